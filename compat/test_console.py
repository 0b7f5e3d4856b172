"""Tests each page of the console in Chromium. Run with `make compat`."""

import os
from pathlib import Path
from urllib.parse import quote, urlsplit

import pytest
from playwright.sync_api import expect

import shim
from shim.testing import Backend, Call, Pause, Text
from tests.support.console import launch_chromium, start_console
from tests.support.hostile import (
    ASSISTANT_ID,
    CROSS_ORIGIN_URL,
    FILES,
    PAYLOAD_NAMES_BY_PAGE,
    THREAD_ID,
    build_payload,
    populate_store,
)
from tests.support.network import httpx

SECTIONS = ["Threads", "Assistants", "Failures", "Rollout", "Comparisons"]


@pytest.fixture(scope="module", autouse=True)
def isolated_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.upper().startswith(("SHIM_", "OPENAI_", "AZURE_", "DASHSCOPE_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        yield


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def backend():
    with Backend() as backend:
        yield backend


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    populate_store(url := f"sqlite:///{tmp_path_factory.mktemp('store')}/store.db")
    return url


@pytest.fixture(scope="module")
def console(store, backend, tmp_path_factory):
    with start_console(
        "console", cwd=tmp_path_factory.mktemp("app"), SHIM_STORE=store, OPENAI_BASE_URL=backend.url
    ) as running_console:
        yield running_console


@pytest.fixture
def open_page(browser):
    """A function that opens a console. Teardown fails on a cross-origin request, a CSP violation or a script error."""
    contexts, problems = [], []

    def open_page(console, **options):
        contexts.append(context := browser.new_context(**options))
        context.set_default_timeout(15_000)
        context.on("request", lambda event: event.url.startswith(f"{console.origin}/") or problems.append(event.url))
        context.on("console", lambda event: "Content Security Policy" in event.text and problems.append(event.text))
        context.on("weberror", lambda event: problems.append(event.error))
        page = context.new_page()
        page.goto(console.link)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert problems == []


def click_and_navigate(page, name, role="link"):
    with page.expect_navigation():
        page.get_by_role(role, name=name, exact=True).first.click()
    page.locator("footer").wait_for()  # After a redirect, the page is requested again with the token.
    page.wait_for_load_state()


def open_first_row(page, section):
    click_and_navigate(page, section)
    with page.expect_navigation():
        page.locator("a.title").first.click()


def assert_escaped(page, *names):
    """Asserts that the payloads `names` appear as text, that none took effect, and that the page fits its width."""
    text = page.locator("main").text_content().lower()
    assert [name for name in names if build_payload(name).lower() not in text] == []
    assert page.locator("x-hit, [onerror], [onfocus], main script").count() == 0
    assert page.evaluate("window.hit") is None
    for address in page.evaluate("[...document.links].map(link => link.href)"):
        assert address.startswith((page.evaluate("origin"), CROSS_ORIGIN_URL))
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (360, "dark")])
def test_every_page_escapes_html_payloads(open_page, console, width, scheme):
    page = open_page(console, viewport={"width": width, "height": 800}, color_scheme=scheme)
    assert console.token not in page.url
    assert_escaped(page, "question")
    open_first_row(page, "Threads")
    assert_escaped(page, *PAYLOAD_NAMES_BY_PAGE["thread"])
    expect(page.locator(".run.failed")).to_contain_text("1,234 tokens in, 56 out")
    click_and_navigate(page, "Assistants")
    assert_escaped(page, "name", "model", "description")
    open_first_row(page, "Assistants")
    assert_escaped(page, "name")
    assert [page.input_value(f"#{name}") for name in PAYLOAD_NAMES_BY_PAGE["assistant"]] == list(
        map(build_payload, PAYLOAD_NAMES_BY_PAGE["assistant"])
    )
    click_and_navigate(page, "Playground")
    assert_escaped(page, "name")
    click_and_navigate(page, "Failures")
    assert_escaped(page, "error", "side", "real")
    click_and_navigate(page, "Rollout")
    page.get_by_text("The numbers, as a table").click()
    assert_escaped(page, "side")
    expect(page.locator("tbody tr")).to_contain_text("100.0%")
    assert page.locator(".charts svg[role=img]:has(circle)").count() == 4  # Tokens need a completed run.
    click_and_navigate(page, "Comparisons")
    assert_escaped(page, "model", "side")
    open_first_row(page, "Comparisons")
    assert_escaped(page, *PAYLOAD_NAMES_BY_PAGE["comparison"])
    assert page.locator(".card .badge").all_text_contents() == ["Failed", "The same"]
    page.goto(f"{console.origin}/threads/{quote(build_payload('id'), safe='')}")
    assert_escaped(page, "id")


def test_html_and_svg_files_are_only_downloaded(open_page, console):
    page = open_page(console)
    open_first_row(page, "Threads")
    for id, content in FILES.items():
        with page.expect_download() as download:
            page.locator(f"a[href*='/files/{id}?']").first.click()
        assert Path(download.value.path()).read_bytes() == content
    assert_escaped(page, "filename")


def test_download_after_restart_does_not_navigate_open_tab(open_page, store, tmp_path):
    with start_console("console", cwd=tmp_path, SHIM_STORE=store) as first:
        page = open_page(first)
        open_first_row(page, "Threads")
        page.wait_for_load_state()
    with start_console("console", cwd=tmp_path, port=urlsplit(first.origin).port, SHIM_STORE=store) as second:
        page.context.new_page().goto(second.link)
        with page.expect_download():
            page.locator("a[href*='/files/']").first.click()
        expect(page.locator("h1")).to_have_text(THREAD_ID)


def test_headers_sent_to_another_local_server_do_not_authenticate(browser, console):
    with Backend() as other, browser.new_context() as context:
        other.on("GET", "/v1/page", lambda request: {})
        page = context.new_page()
        page.goto(console.link)
        open_first_row(page, "Threads")
        with page.expect_navigation():  # Navigates from the console, like a link in a stored message.
            page.evaluate("address => location.assign(address)", f"{other.url}/page")
        assert page.evaluate("[document.cookie, localStorage.length, sessionStorage.length]") == ["", 0, 0]
        (received,) = [request.headers for request in other.requests if request.path == "/v1/page"]
        assert console.token not in str(received)
        headers = {name: value for name, value in received.items() if name != "host"}
        assert httpx.get(f"{console.origin}/threads", headers=headers).status_code == 401


def test_url_without_token_opens_after_login(browser, open_page, console):
    page = open_page(console, viewport={"width": 800, "height": 300})
    address = page.locator("a.title").first.evaluate("link => link.href")
    assert address == f"{console.origin}/threads/{quote(THREAD_ID, safe='')}"
    page.goto(f"{console.origin}/static/missing?token=wrong")  # A wrong token does not replace the stored one.
    page = page.context.new_page()
    page.goto(address, wait_until="commit")
    expect(page.locator("h1")).to_have_text(THREAD_ID)
    expect(page).to_have_url(address)
    page.wait_for_load_state()
    page.evaluate("scrollTo(0, 400)")
    with page.expect_navigation():
        page.get_by_role("link", name="Failures").dispatch_event("click")
    page.go_back(wait_until="commit")
    expect(page.locator("html")).to_have_js_property("scrollTop", 400)
    with browser.new_page() as unauthenticated_page:
        unauthenticated_page.goto(address)
        expect(unauthenticated_page.get_by_text("The link is needed")).to_be_visible()


def test_unsaved_edit_survives_console_restart(open_page, tmp_path):
    (tmp_path / "shim.toml").write_text('store = "sqlite:///store.db"\nassistants.asst_1.model = "m"')
    with start_console("console", cwd=tmp_path) as first:
        page = open_page(first)
        open_first_row(page, "Assistants")
        page.get_by_label("Name").fill("Typed")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("does not respond")
    with start_console("console", cwd=tmp_path, port=urlsplit(first.origin).port) as second:
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("Open the link")
        page.context.new_page().goto(second.link)
        # Disabled at once, so a double click saves once.
        assert page.get_by_role("button", name="Save").evaluate("save => (save.click(), save.disabled)")
        expect(page.get_by_role("status")).to_contain_text("Saved.")
        assert page.locator("h1").text_content() == "Typed"


def test_search_is_keyboard_accessible(open_page, console):
    page = open_page(console)
    page.keyboard.press("Tab")
    expect(page.get_by_text("Skip to the content")).to_be_in_viewport()
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    page.keyboard.insert_text(build_payload("output"))
    page.keyboard.press("Tab")
    page.keyboard.insert_text(build_payload("absent"))
    with page.expect_navigation():
        page.keyboard.press("Enter")
    expect(page.get_by_text("No thread matches")).to_be_visible()
    page.get_by_label("Metadata").clear()
    page.get_by_label("Has a failed run").check()
    page.get_by_label("Age").select_option("newer-1h")
    click_and_navigate(page, "Search", "button")
    assert_escaped(page, "question")
    assert page.get_by_label("Text or thread id").input_value() == build_payload("output")
    expect(page.locator(".rows li")).to_contain_text(THREAD_ID)


def test_editor_preserves_input_and_line_endings(open_page, console, store, backend):
    assistants = shim.OpenAI(base_url=backend.url, api_key="k", store=store).beta.assistants
    assistant = assistants.create(
        model="m", name="two\nlines", description="\0\r", instructions="\none\r\ntwo\nthree\r\n"
    )
    page = open_page(console)
    page.goto(f"{console.origin}/assistants/{assistant.id}")
    click_and_navigate(page, "Save", "button")
    expect(page.get_by_role("status")).to_have_text("Nothing was changed.")
    typed = page.input_value("#instructions") + build_payload("typed")
    page.get_by_label("Instructions").fill(typed)
    page.get_by_label("Temperature").fill("7")
    click_and_navigate(page, "Save", "button")
    expect(page.get_by_role("alert")).to_contain_text("Expected a value <= 2")
    assert (page.input_value("#instructions"), page.input_value("[aria-invalid]")) == (typed, "7")
    page.get_by_label("Temperature").fill("0.5")
    click_and_navigate(page, "Save", "button")
    assert_escaped(page)
    edited = {"instructions": assistant.instructions + build_payload("typed"), "temperature": 0.5}
    assert assistants.retrieve(assistant.id).to_dict() == assistant.to_dict() | edited
    assistants.delete(assistant.id)


def test_playground_streams_submits_outputs_and_cancels(open_page, console, backend):
    pause = Pause()
    backend.reply(Call("f", {"a": build_payload("asked")}))
    backend.reply(Text(build_payload("early"), pause, " and late"))
    backend.reply(Text("Never ends", Pause()))
    page = open_page(console)
    page.goto(f"{console.origin}/playground/{quote(ASSISTANT_ID, safe='')}")
    page.get_by_label("Message").fill(build_payload("typed"))
    page.keyboard.press("Control+Enter")
    page.get_by_label("Output of").fill(build_payload("given"))
    page.get_by_role("button", name="Send the outputs").click()
    page.locator(".streamed .text").wait_for()
    assert_escaped(page, "typed", "early")
    assert "and late" not in page.locator("main").text_content()
    pause.release()
    page.get_by_label("Message").fill("Again.")
    assert_escaped(page, "typed", "given", "early")
    assert backend.requests[-1].body["input"][-1]["output"] == build_payload("given")
    page.get_by_role("button", name="Send").click()
    page.get_by_text("Never ends").wait_for()
    click_and_navigate(page, "Cancel the run", "button")
    assert backend.requests[-1].disconnected.wait(10)
    click_and_navigate(page, "Threads")
    assert page.locator(".rows li").count() == 1


def test_unsent_message_survives_streaming_and_tool_round(open_page, console, backend):
    backend.reply(Text("Let me see", pause := Pause()), Call("f", {}))
    backend.reply("Done.")
    page = open_page(console, viewport={"width": 360, "height": 800})
    page.goto(f"{console.origin}/playground/{quote(ASSISTANT_ID, safe='')}")
    expect(page.locator(".address")).to_contain_text(backend.url)
    page.get_by_label("Message").fill("First.")
    page.keyboard.press("Control+Enter")
    page.get_by_text("Let me see").wait_for()
    page.keyboard.type("Next.")
    pause.release()
    page.get_by_label("Output of").fill("Given.")
    page.reload()
    expect(page.get_by_label("Output of")).to_have_value("Given.")
    click_and_navigate(page, "Send the outputs", "button")
    expect(page.get_by_label("Message")).to_have_value("Next.")
    backend.reply("Done again.")
    click_and_navigate(page, "Send", "button")
    expect(page.get_by_label("Message")).to_have_value("")


def test_leaving_unsaved_edit_requires_confirmation(open_page, console):
    page, dialog_types = open_page(console), []
    page.on("dialog", lambda dialog: (dialog_types.append(dialog.type), dialog.dismiss()))
    open_first_row(page, "Assistants")
    click_and_navigate(page, "Playground")
    click_and_navigate(page, "Editor")
    assert dialog_types == []
    page.get_by_label("Temperature").fill("7")
    for dialog_count in (1, 2):  # On the second iteration, the form shows the input of a rejected save.
        with page.expect_event("dialog"):
            page.get_by_role("link", name="Playground").click(no_wait_after=True)
        assert page.get_by_label("Temperature").input_value() == "7"
        click_and_navigate(page, "Save", "button")
        assert dialog_types == ["beforeunload"] * dialog_count


def test_each_page_shows_empty_state_without_store(open_page, tmp_path):
    with start_console("console", cwd=tmp_path, SHIM_STORE=f"sqlite:///{tmp_path}/store.db") as empty:
        page = open_page(empty)
        for section in SECTIONS:
            click_and_navigate(page, section)
            expect(page.locator(".empty h2")).to_contain_text("No ")
    assert list(tmp_path.iterdir()) == []


def test_the_demo_needs_no_key_and_ignores_the_users_settings(open_page, tmp_path):
    (tmp_path / "shim.toml").write_text("not TOML")
    user_environment = {
        "SHIM_STORE": f"sqlite:///{tmp_path}/mine.db",
        "SHIM_BACKEND_URL": CROSS_ORIGIN_URL,
        "TMPDIR": str(tmp_path),
    }
    with start_console("demo", "--console", cwd=tmp_path, **user_environment) as demo:
        page = open_page(demo)
        for section in SECTIONS:
            click_and_navigate(page, section)
            expect(page.locator(".samples")).to_be_visible()
            assert page.locator(".empty").count() == 0
        open_first_row(page, "Comparisons")
        assert page.locator(".badge.bad").count() == 0
        open_first_row(page, "Threads")
        expect(page.locator(".message").last).to_contain_text("in its box.[1]")
        expect(page.get_by_label("Citations")).to_contain_text("returns-policy.md")
        click_and_navigate(page, "Assistants")
        click_and_navigate(page, "Try Shop support (sample)")
        page.get_by_label("Message").fill("A chart, please.")
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".message img")).to_have_js_property("naturalWidth", 432, timeout=15_000)
    assert [path.name for path in tmp_path.iterdir()] == ["shim.toml"]
