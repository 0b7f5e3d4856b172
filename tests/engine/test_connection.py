"""The backend and key that a run uses when the settings change during it."""

import openai
import pytest

import shim
from shim.testing import Backend, Call
from tests.support.app import Chat
from tests.support.rollout import set_flag
from tests.support.settings import write_settings


def test_tool_outputs_for_a_removed_backend_are_rejected_and_the_run_can_be_cancelled(backend):
    set_flag(100, rollout_kind="model")
    chat = Chat(shim.OpenAI(base_url=backend.url, api_key="k"))
    backend.reply(Call("get_weather"))
    run = chat.stream_run()[-1].data
    write_settings("run_expiry = 600")
    chat.client = shim.OpenAI(base_url=backend.url, api_key="k")  # A running client retains the backend.
    with pytest.raises(openai.BadRequestError, match="the backend 'next', which is no longer in the settings"):
        chat.submit_outputs(run)
    assert chat.wait_for_run(chat.cancel_run(run)).status == "cancelled"
    chat.assert_usable(backend)


def test_a_backend_whose_key_variable_is_unset_does_not_get_the_clients_key(backend, monkeypatch):
    monkeypatch.setenv("NEXT_KEY", "sk-next-key")
    with Backend(lambda request: "Hi.") as other:
        set_flag(100, f'from = "default"\nto = "next"\n[backends.next]\nurl = "{other.url}"\nkey_env = "NEXT_KEY"')
        chat = Chat(shim.OpenAI(base_url=backend.url, api_key="sk-first-key"))
        chat.stream_run()
        monkeypatch.delenv("NEXT_KEY")
        chat.stream_run()
    assert [request.headers.get("authorization") for request in other.requests] == ["Bearer sk-next-key", None]
