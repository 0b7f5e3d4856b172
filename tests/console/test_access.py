"""Validation of the token, the Host header and the Origin header."""

import socket
import sys

from tests.support.commands import run_shim_command
from tests.support.console import ORIGIN, TOKEN

DECLARED_ASSISTANTS = {"asst_1": {"model": "m"}}


def test_token_is_required_and_cookie_does_not_contain_it(open_console):
    console = open_console()
    ((name, value),) = console.cookies.items()
    assert name.endswith("8765") and TOKEN not in value
    console.cookies.clear()
    for path in ("/", "/threads/x", "/files/x", "/nowhere", "/?token=", "/?token=wröng", f"/?token={value}"):
        assert console.get(path).status_code == 401
    assert console.get("/", headers={"cookie": f"{name}={TOKEN}"}).status_code == 401
    assert "Store" not in console.get("/static/missing").text
    response = console.get(f"/nowhere?token={TOKEN}")
    assert "HttpOnly; SameSite=Strict" in response.headers["set-cookie"] and TOKEN not in response.text
    assert response.headers["referrer-policy"] == "same-origin"
    assert response.headers["content-security-policy"].startswith("default-src 'none'")
    assert console.get("/nowhere").status_code == 404


def test_browser_gets_no_cookie_and_page_reports_whether_token_was_accepted(open_console):
    console = open_console()
    console.cookies.clear()
    console.headers["user-agent"] = "Mozilla/5.0 (Macintosh) AppleWebKit/605.1.15 Version/17.4 Safari/605.1.15"
    response = console.get(f"/assistants?token={TOKEN}")
    assert (
        'data-access="given"' in response.text and TOKEN not in response.text and "set-cookie" not in response.headers
    )
    assert 'data-access="needed"' in console.get("/assistants").text
    assert "data-access" not in console.get("/static/missing?token=wrong").text


def test_only_loopback_hosts_are_accepted(open_console):
    console = open_console()
    for host in ("example.test:8765", "127.0.0.1.example.test", "localhost.example.test", "notlocalhost", ""):
        response = console.get(f"/?token={TOKEN}", headers={"host": host})
        assert response.status_code == 403 and "set-cookie" not in response.headers
    assert console.get(f"/nowhere?token={TOKEN}", headers={"host": "localhost:9000"}).status_code == 404


def test_post_requires_the_console_origin(open_console, backend):
    console = open_console(assistants=DECLARED_ASSISTANTS)
    del console.headers["origin"]
    for origin in (None, "null", "http://127.0.0.1:8766", "http://127.0.0.1", "http://example.test", ORIGIN + "0"):
        for path in ("/assistants/asst_1", "/playground/asst_1"):
            form = {"name": "x", "question": "x", "side": "default"}
            assert console.post(path, data=form, headers={"origin": origin} if origin else {}).status_code == 403
    assert backend.requests == []


def test_missing_extra_is_reported_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    for command in (["console"], ["demo", "--console"]):
        status, output = run_shim_command(*command)
        assert status == 1 and "jinja2" in output and "pip install 'assistants-shim[console]'" in output


def test_port_in_use_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        status, output = run_shim_command("console", "--port", listener.getsockname()[1])
    assert status == 1 and "--port 0" in output
