"""The playground, used by a client without JavaScript."""

import pytest

import shim
from shim.admin import reports
from shim.admin.playground import Playground
from shim.admin.reports import StoreReader
from shim.admin.sampling import SampleFilter
from shim.app import environment
from shim.app.application import App
from shim.app.environment import build_environment_connection
from shim.cli.compare import run_compare
from shim.dialects.registry import OPENAI
from shim.engine.tools.base import RunContext
from shim.engine.tools.run_files import read_file, read_local_filenames
from shim.model.errors import InvalidRequestError
from shim.runtime.base import run_without_loop
from shim.testing import Backend, Call, HttpError
from tests.support.app import WEATHER_TOOL
from tests.support.console import BING_TOOL, parse_form
from tests.support.sql import snapshot_store
from tests.support.stores import get_vector_stores_resource


def post_question(console, id="asst_1", **form):
    return console.post(f"/playground/{id}", data={"question": "Hello?", "side": "default", **form})


@pytest.mark.parametrize("id", ["asst_1", "asst_dash-scope"])
def test_tool_round_writes_nothing_to_the_store(open_console, backend, store_url, id):
    backend.reply(Call("get_weather", {"city": "Paris"}, call_id="call_1"))
    backend.reply("It is sunny.")
    console = open_console(assistants={id: {"model": "m", "tools": [WEATHER_TOOL]}}, models={"m": "real"})
    waiting = post_question(console, id)
    form = {name: text or "sun\r\nny" for name, text in parse_form(waiting).items()}
    assert "It is sunny." in console.post(waiting.url, data=form).text
    assert (backend.requests[-1].body["model"], backend.requests[-1].body["input"][-1]["output"]) == ("real", "sun\nny")
    assert snapshot_store(store_url) == {}


def test_thread_from_before_a_restart_is_replaced_by_a_new_one(open_console, backend):
    backend.reply("Hello.")
    url = post_question(open_console(assistants={"asst_1": {"model": "m"}})).url
    restarted = open_console(assistants={"asst_1": {"model": "m"}})
    for page in (restarted.get(url), restarted.post(url, data={"question": "Still?", "side": "default"})):
        assert "ended when the console stopped" in page.text and 'action="/playground/asst_1"' in page.text
    assert parse_form(page)["question"] == "Still?"


def test_legacy_service_is_not_called_even_as_a_fallback(open_console, backend):
    backend.default = lambda request: HttpError(401, "No such key.")
    with Backend() as legacy_backend:
        rollout = {"from": "old", "percent": 0, "fallback": True}
        backends = {"old": {"url": legacy_backend.url, "api": "assistants"}}
        console = open_console(assistants={"asst_1": {"model": "m"}}, backends=backends, rollout=rollout)
        assert "No such key." in post_question(console).text
        rejected = post_question(console, side="old")
        assert rejected.status_code == 400 and parse_form(rejected)["question"] == "Hello?"
        assert legacy_backend.requests == legacy_backend.probes == []


def test_dialect_variables_take_precedence_and_backend_url_is_shown(open_console, backend, monkeypatch):
    declared = {
        "asst_1": {"model": "m"},
        "asst_dash-scope": {"model": "m"},
        "asst_2": {"model": "m", "tools": [BING_TOOL]},
    }
    with Backend(lambda request: "From the other.") as other:
        root = other.url.removesuffix("/v1")
        monkeypatch.setenv("DASHSCOPE_HTTP_BASE_URL", f"{root}/api/v1")
        monkeypatch.setenv("DASHSCOPE_API_KEY", "dash-key")
        monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", root)
        console = open_console(assistants=declared)
        for id, url in zip(declared, [backend.url, f"{root}/compatible-mode/v1", f"{root}/openai/v1"], strict=True):
            assert f"To <code>{url}</code>" in console.get(f"/playground/{id}").text
        page = open_console(assistants=declared, backends={"b": {"url": other.url}}).get("/playground/asst_1")
        assert f"<b>default</b> at <code>{backend.url}<" in page.text and f"<b>b</b> at <code>{other.url}<" in page.text
        assert other.requests == other.probes == []
        assert "From the other." in post_question(console, "asst_dash-scope").text
        assert other.requests[-1].headers["authorization"] == "Bearer dash-key"
    assert backend.requests == backend.probes == []


def test_default_url_is_rejected_without_a_key(open_console, sync_client, backend, monkeypatch):
    backend.default = lambda request: "Answered."
    id = sync_client.beta.assistants.create(model="m").id
    monkeypatch.setattr(environment, "DEFAULT_URL", backend.url)
    monkeypatch.delenv("OPENAI_BASE_URL")
    rejected = post_question(open_console(), id)
    assert (
        rejected.status_code == 400
        and "OPENAI_API_KEY" in rejected.text
        and parse_form(rejected)["question"] == "Hello?"
    )
    with pytest.raises(InvalidRequestError, match="OPENAI_API_KEY"):
        run_compare("default", None, SampleFilter(turn_count=1), yes=True, as_json=False)
    assert backend.requests == []
    assert "Answered." in post_question(open_console(backend_key="k"), id).text


def test_connected_agent_is_run(open_console, backend):
    tool = {"type": "connected_agent", "connected_agent": {"id": "asst_2", "name": "other", "description": "d"}}
    for reply in (Call("other", {"query": "Well?"}), "From the other.", "Done."):
        backend.reply(reply)
    console = open_console(assistants={"asst_1": {"model": "m", "tools": [tool]}, "asst_2": {"model": "m"}})
    assert "From the other." in post_question(console).text


def test_local_files_are_searched_and_read(open_console, backend):
    client = shim.OpenAI(base_url=backend.url, api_key="k", profile="vllm")
    file = client.files.create(file=("menu.txt", b"Tacos are on Tuesday."), purpose="assistants")
    vector_store = get_vector_stores_resource(client).create()
    get_vector_stores_resource(client).files.create_and_poll(
        file.id, vector_store_id=vector_store.id, poll_interval_ms=10
    )
    resources = {"file_search": {"vector_store_ids": [vector_store.id]}, "code_interpreter": {"file_ids": [file.id]}}
    id = client.beta.assistants.create(model="m", tools=[{"type": "file_search"}], tool_resources=resources).id
    backend.default = lambda request: (
        "Tuesday." if len(request["input"]) > 1 else Call(request["tools"][0]["name"], {"query": "tacos"})
    )
    assert "Tacos are on Tuesday." in post_question(open_console(profile="vllm"), id).text

    async def read_chunks(context):
        name, chunks = await read_file(context, file.id)
        return name, [chunk async for chunk in chunks]

    app = App(profile="vllm")
    playground = Playground(app, reader := StoreReader(app.settings))
    assistant = reports.get_assistant(reader, app.create_context(OPENAI, build_environment_connection()), id)
    started, call_context = (
        playground.start_run(assistant, "default", None, "Hello?"),
        playground._create_context(OPENAI, "default"),
    )
    assert read_local_filenames(call_context, started.run.tool_resources["code_interpreter"]["file_ids"]) == {
        file.id: "menu.txt"
    }
    assert run_without_loop(
        read_chunks(RunContext(call_context, call_context.create_backend_client(), started.run))
    ) == (
        "menu.txt",
        [b"Tacos are on Tuesday."],
    )
    while started.queue.get() is not None:
        pass
