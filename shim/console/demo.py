"""The sample data of `shim demo --console`: a shop's assistants, run by shim on the scripted backend.

`SampleResponder` generates the backend's responses, for the sample threads and for the playground.
"""

import base64
import itertools
import logging
import os
import re
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import chdir, closing, contextmanager
from importlib import resources
from pathlib import Path
from typing import Any
from unittest import mock

from shim.admin.compare import Comparison
from shim.admin.sampling import SampleFilter
from shim.app.application import App
from shim.clients.drop_in import OpenAI
from shim.model.objects import Json
from shim.testing import Annotation, Backend, Call, HttpError, Item, Pause, Text
from shim.testing.script import Part

ORDER_QUESTION = "Where is order 1042? It should have come on Monday."
ORDER_TOOL_OUTPUT = '{"status": "shipped", "arrives": "Thursday"}'
RETURNS_QUESTION = "Can I send a helmet back if it does not fit?"
CHART_QUESTION = "Draw a chart of the bicycles sold in each of the last six months."
CONTAINER_ID = "cntr_sample"

_RESPONSES_BY_QUESTION = {  # The first model's response, then the second model's if it differs.
    "When is the workshop open?": ["From 9 to 6, Monday to Saturday."],
    "How often should I oil the chain?": [
        "About every 200 km.",
        "Every 150 to 250 km, and after any ride in the rain.",
    ],
    "Do you deliver assembled bicycles?": ["Yes. You only fit the pedals and turn the handlebar."],
    "What pressure do road tyres need?": ["Usually 5 to 7 bar.", "The range is on the tyre's side: often 5 to 7 bar."],
    "Is there a warranty on frames?": ["Frames have five years, and other parts two."],
    "Can I book a test ride?": ["Yes, on any weekday.", "Yes. Test rides are free, and take about half an hour."],
    "Do you repair electric bicycles?": ["Yes, apart from the inside of the battery."],
}
_QUOTA_ERROR_QUESTION, _CONTENT_FILTER_QUESTION = (
    "Summarise the whole parts catalogue.",
    "How do I open a lock without its key?",
)
SHORT_QUESTIONS = [
    *_RESPONSES_BY_QUESTION,
    *_RESPONSES_BY_QUESTION,
    _QUOTA_ERROR_QUESTION,
    *_RESPONSES_BY_QUESTION,
    _CONTENT_FILTER_QUESTION,
    *_RESPONSES_BY_QUESTION,
]
_MONTHLY_SALES = [31, 44, 58, 83, 96, 72]


class SampleResponder:
    """Selects the scripted backend's response from the last input item of a request."""

    word_delay_seconds = 0.0

    def respond(self, request: Json) -> list[Part]:
        last_item, is_second_model = request["input"][-1], request["model"] == "scripted-b"
        tools, question = {tool["type"] for tool in request.get("tools", [])}, str(last_item.get("content"))
        if last_item.get("type") == "function_call_output":
            if last_item["output"] == ORDER_TOOL_OUTPUT:
                return [
                    self._build_text("Order 1042 has shipped, and should reach you on Thursday. Sorry for the wait.")
                ]
            return [self._build_text(f"The function returned: {last_item['output'][:500]}")]
        if responses := _RESPONSES_BY_QUESTION.get(question):
            return [self._build_text(responses[-1 if is_second_model else 0])]
        if question == _QUOTA_ERROR_QUESTION:
            return [HttpError(429, "You have used up your quota.", "insufficient_quota")]
        if question == _CONTENT_FILTER_QUESTION:
            return [HttpError(400, "The content filter refused this prompt.", "content_filter")]
        if "order" in question.lower() and "function" in tools:
            number = next(iter(re.findall(r"\d+", question)), "1042")
            return [Call("find_order", {"number": f"#{number}" if is_second_model else number})]
        if "chart" in question.lower() and "code_interpreter" in tools:
            return [
                _build_chart_call(),
                self._build_text("Sales rose to 96 bicycles in the fifth month, and then fell to 72."),
            ]
        if question == RETURNS_QUESTION and "file_search" in tools:
            source = {"file_id": "file-returns-policy", "filename": "returns-policy.md"}
            search_result = {
                **source,
                "score": 0.91,
                "text": "Unused helmets may be returned within 30 days, in their box.",
            }
            search = Item(
                {
                    "type": "file_search_call",
                    "status": "completed",
                    "queries": ["helmet returns"],
                    "results": [search_result],
                }
            )
            words = self._build_text("Yes, within 30 days, if it is unused and in its box.").fragments
            return [search, Text(*words, Annotation({"type": "file_citation", **source}))]
        return [
            self._build_text(
                "This is a scripted answer: no model has read your message. Run shim console to try a real one."
            )
        ]

    def _build_text(self, text: str) -> Text:
        if not self.word_delay_seconds:
            return Text(text)
        return Text(*(fragment for word in Text(text).fragments for fragment in (word, Pause(self.word_delay_seconds))))


def _build_chart_call() -> Item:
    chart = resources.files(__package__).joinpath("sample_chart.png").read_bytes()
    image = {"type": "image", "url": f"data:image/png;base64,{base64.b64encode(chart).decode()}"}
    code = f"sold = {_MONTHLY_SALES}\nplt.bar(range(6), sold)\nprint(sum(sold))"
    outputs = [{"type": "logs", "logs": str(sum(_MONTHLY_SALES))}, image]
    return Item(
        {
            "type": "code_interpreter_call",
            "status": "completed",
            "container_id": CONTAINER_ID,
            "code": code,
            "outputs": outputs,
        }
    )


_SUPPORT_ASSISTANT_ID = "asst_sample_support"
_SETTINGS_TEMPLATE = """
store = "sqlite:///samples.db"
backends.current = {{url = "{url}", models = {{"*" = "scripted-a"}}}}
backends.candidate = {{url = "{url}", models = {{"*" = "scripted-b"}}}}
rollout = {{from = "current", to = "candidate", percent = 50, deny.metadata.topic = "orders"}}

[assistants.asst_sample_support]
name = "Shop support (sample)"
model = "sample-model"
instructions = "You answer for a bicycle shop.\\nLook an order up before you say anything about it. Cite the policy."
tools = [
    {{type = "function", function = {{name = "find_order", parameters = {order_schema}}}}},
    {{type = "file_search"}},
    {{type = "code_interpreter"}},
]
tool_resources.file_search.vector_store_ids = ["vs_policies"]
"""
_ORDER_SCHEMA = '{type = "object", properties.number.type = "string"}'
_BACKDATED_THREAD_COUNT, _BACKDATED_HOURS = 96, 23


@contextmanager
def open_sample_app() -> Iterator[App]:
    """Yields an App on a temporary store, with the user's settings, keys and proxies removed from the environment."""
    excluded_prefixes = ("SHIM_", "OPENAI_", "AZURE_", "DASHSCOPE_")
    inherited_variables = {
        name: value for name, value in os.environ.items() if not name.upper().startswith(excluded_prefixes)
    }
    responder = SampleResponder()
    with tempfile.TemporaryDirectory(prefix="shim-samples-") as directory, Backend(responder.respond) as backend:
        backend.on("POST", "/v1/containers", lambda request: {"id": CONTAINER_ID})
        config = Path(directory, "shim.toml")
        config.write_text(_SETTINGS_TEMPLATE.format(url=backend.url, order_schema=_ORDER_SCHEMA))
        sample_variables = {"SHIM_CONFIG": str(config), "OPENAI_BASE_URL": backend.url, "OPENAI_API_KEY": "sample"}
        variables = {**inherited_variables, **sample_variables, "no_proxy": "*", "NO_PROXY": "*"}
        with mock.patch.dict(os.environ, variables, clear=True), chdir(directory):  # It has no `.env` file.
            app = App()
            with closing(app.database):
                _populate_store(app)
                responder.word_delay_seconds = 0.04
                yield app


def _populate_store(app: App) -> None:
    logging.disable(logging.ERROR)  # Some of the samples fail on purpose.
    try:
        with warnings.catch_warnings(), OpenAI() as client:
            warnings.simplefilter("ignore", DeprecationWarning)
            _create_sample_threads(client)
        context = app.create_operator_context()
        Comparison(context, "candidate", None, SampleFilter(turn_count=12)).replay_turns(lambda: None)
    finally:
        logging.disable(logging.NOTSET)


def _create_sample_threads(client: OpenAI) -> None:
    instructions = "Answer in one or two sentences."
    faq_assistant = client.beta.assistants.create(
        model="sample-model", name="Quick answers (sample)", instructions=instructions
    )
    questions = itertools.cycle(SHORT_QUESTIONS)
    for number in range(_BACKDATED_THREAD_COUNT, 0, -1):
        with _shift_clock_back(
            number / _BACKDATED_THREAD_COUNT * _BACKDATED_HOURS * 3600
        ):  # So that the charts have a day to show.
            _run_conversation(client, faq_assistant.id, "faq", next(questions))
    _run_conversation(client, _SUPPORT_ASSISTANT_ID, "returns", RETURNS_QUESTION)
    _run_conversation(client, _SUPPORT_ASSISTANT_ID, "sales", CHART_QUESTION)
    _run_conversation(client, _SUPPORT_ASSISTANT_ID, "orders", ORDER_QUESTION, RETURNS_QUESTION)


@contextmanager
def _shift_clock_back(seconds: float) -> Iterator[None]:
    now = time.time
    with mock.patch("time.time", lambda: now() - seconds):
        yield


def _run_conversation(client: OpenAI, assistant_id: str, topic: str, *questions: str) -> None:
    runs = client.beta.threads.runs
    thread = client.beta.threads.create(metadata={"sample": "yes", "topic": topic})
    for question in questions:
        message: Any = {"role": "user", "content": question}
        *_, last_event = runs.create(thread.id, assistant_id=assistant_id, additional_messages=[message], stream=True)
        if last_event.event == "thread.run.requires_action" and (action := last_event.data.required_action):
            output: Any = {
                "tool_call_id": action.submit_tool_outputs.tool_calls[0].id,
                "output": ORDER_TOOL_OUTPUT,
            }
            list(runs.submit_tool_outputs(last_event.data.id, thread_id=thread.id, tool_outputs=[output], stream=True))
