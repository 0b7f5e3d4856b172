"""`shim.testing` rejects the requests that the real service rejects. The other tests depend on that validation."""

import openai
import pytest

from shim.testing import Backend, Call, Reasoning

USER_MESSAGE = {"role": "user", "content": "Hi"}


@pytest.mark.parametrize(
    ("select_items", "message"),
    [
        (lambda reasoning, call, output: [reasoning, call], "No tool output found"),
        (lambda reasoning, call, output: [output], "No tool call found"),
        (lambda reasoning, call, output: [call, output], "without its required 'reasoning' item"),
        (lambda reasoning, call, output: [reasoning, USER_MESSAGE], "without its required following item"),
        (lambda reasoning, call, output: [{**reasoning, "encrypted_content": None}, call, output], "not found"),
        (lambda *_: [{"role": "assistant", "content": [{"type": "input_text", "text": "x"}]}], "input_text"),
        (lambda reasoning, call, output: [reasoning, call, output], "no reply left"),
    ],
)
def test_invalid_input_is_rejected(select_items, message):
    with Backend() as backend:
        client = openai.OpenAI(base_url=backend.url, api_key="k")
        backend.reply(Reasoning(), Call("f"))
        reasoning, call = client.post("/responses", body={"model": "m", "input": [USER_MESSAGE]}, cast_to=object)[
            "output"
        ]
        output = {"type": "function_call_output", "call_id": call["call_id"], "output": ""}
        with pytest.raises(openai.BadRequestError, match=message):
            client.post(
                "/responses",
                body={"model": "m", "store": False, "input": [USER_MESSAGE, *select_items(reasoning, call, output)]},
                cast_to=object,
            )
