"""Spans, through the real OpenTelemetry SDK."""

import json

import pytest
import time_machine
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from shim.engine.runner import heartbeat
from shim.testing import Call, Cut, Fail, HttpError, Item, Pause, Text
from tests.support.app import Chat, read_events_until, simulate_other_process, wait_until
from tests.support.commands import run_python
from tests.support.dashscope_app import DashScopeChat
from tests.support.foundry_tools import create_connected_agent, run_agent, start_agent_run
from tests.support.gateway import BACKEND_KEY, create_openai_client, serve_in_thread
from tests.support.rollout import create_migrated_chat, set_flag

slow = pytest.mark.slow
SECRET = "my secret plan"
SEMANTIC_CONVENTION_ATTRIBUTES = {
    value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI_")
}
RUN, CHAT, WEATHER = "invoke_agent", "chat test-model", "execute_tool get_weather"


class SpanRecorder(SpanProcessor):
    def __init__(self):
        self.started_spans, self.exporter = [], InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(self)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))

    def on_start(self, span, parent_context=None):
        self.started_spans.append(span)

    def start_caller_span(self, name="caller"):
        return self.provider.get_tracer("app").start_as_current_span(name)

    def wait_for_spans(self):
        """Returns every span in start order, once all have been exported."""
        wait_until(
            lambda: (
                len(self.exporter.get_finished_spans()) == len(self.started_spans)
                and not heartbeat.has_active_workers()
            )
        )
        return self.started_spans

    def find_spans(self, name):
        return [span for span in self.wait_for_spans() if span.name == name]

    def format_tree(self, parent=None):
        """Formats each span as its name, its error after "!", and its children in brackets."""
        spans = [span for span in self.wait_for_spans() if (span.parent and span.parent.span_id) == parent]
        return ", ".join(map(self._format_subtree, spans))

    def _format_subtree(self, span):
        error, children = span.attributes.get("error.type"), self.format_tree(span.context.span_id)
        assert span.status.is_ok == (error is None)
        return span.name + (f"!{error}" if error else "") + (f"[{children}]" if children else "")


@pytest.fixture
def traces(monkeypatch):
    traces = SpanRecorder()
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: traces.provider)  # A process can set it only once.
    yield traces
    for span in traces.started_spans:
        assert SECRET not in span.to_json() and "sk-first-key" not in span.to_json()
        assert not span.events and not span.status.description
        assert {name for name in span.attributes if name.startswith("gen_ai.")} <= SEMANTIC_CONVENTION_ATTRIBUTES


def run_tool_round(chat, backend, stream=False):
    backend.reply(Call("get_weather", {"city": SECRET}, call_id="call_1"))
    backend.reply(SECRET)
    run = chat.stream_run()[-1].data if stream else chat.run_and_wait()
    outputs = [{"tool_call_id": "call_1", "output": SECRET}]
    return (
        list(chat.submit_outputs(run, outputs, stream=True))[-1].data
        if stream
        else chat.wait_for_run(chat.submit_outputs(run, outputs))
    )


@pytest.mark.parametrize("stream", [True, pytest.param(False, marks=slow)])
def test_a_tool_round_is_under_the_callers_span(traces, client, backend, request_ids, stream):
    chat = Chat(client, SECRET, instructions=SECRET, temperature=0.5)
    with traces.start_caller_span():
        run = run_tool_round(chat, backend, stream)
    assert traces.format_tree() == f"caller[{RUN}[{CHAT}], {WEATHER}, {RUN}[{CHAT}]]"
    (first, second), (function,), turns = traces.find_spans(RUN), traces.find_spans(WEATHER), traces.find_spans(CHAT)
    assert [link.context.span_id for link in second.links] == [first.context.span_id]
    assert turns[0].start_time < function.start_time <= first.end_time and function.end_time <= second.start_time
    assert [span.attributes["shim.run.status"] for span in (first, second)] == ["requires_action", "completed"]
    for spans in (turns, [first, second]):
        assert sum(span.attributes["gen_ai.usage.input_tokens"] for span in spans) == run.usage.prompt_tokens
        assert [span.attributes["shim.request_id"] for span in spans] == ["req_1", "req_2"]
        assert {span.attributes["gen_ai.conversation.id"] for span in spans} == {chat.id}
    assert [span.attributes["gen_ai.response.finish_reasons"] for span in turns] == [("tool_calls",), ("stop",)]
    assert (turns[0].kind, turns[0].attributes["gen_ai.request.temperature"]) == (trace.SpanKind.CLIENT, 0.5)
    assert function.attributes["gen_ai.tool.call.id"] == "call_1"


@slow
def test_a_run_is_one_trace_when_its_caller_has_none(traces, chat, backend):
    run_tool_round(chat, backend)
    assert traces.format_tree() == f"{RUN}[{CHAT}, {WEATHER}, {RUN}[{CHAT}]]"


@slow
def test_each_attempt_has_a_span_without_the_error_message(traces, chat, backend):
    backend.reply(HttpError(503, SECRET, type="", headers={"retry-after-ms": "1"}))
    backend.reply("Half", Fail("server_error", SECRET))
    assert chat.run_and_wait().status == "failed"
    assert traces.format_tree() == f"{RUN}!server_error[{CHAT}!HTTP 503, {CHAT}!server_error]"


@slow
@pytest.mark.parametrize(("ending", "error"), [("cancel", ""), ("expire", "!expired"), ("leave", "!worker_died")])
def test_early_termination_ends_every_span(traces, chat, backend, ending, error):
    backend.reply(Text("Half", Pause()))
    stream = chat.start_run(stream=True)
    run = read_events_until(stream, "thread.message.delta")[0].data
    with time_machine.travel(run.expires_at + 2 if ending == "expire" else run.created_at + 1):
        if ending == "cancel":
            chat.cancel_run(run)
        elif ending == "leave":
            heartbeat.release_all_leases()
        list(stream)
    assert traces.format_tree() == f"{RUN}{error}[{CHAT}{error}]"


@slow
@pytest.mark.parametrize("error", ["", "!expired"])
def test_termination_in_requires_action_creates_the_remaining_spans(traces, sync_chat, backend, error):
    backend.reply(Call("get_weather"), Call("my_secret_plan"))
    run = sync_chat.run_and_wait()
    with time_machine.travel(run.expires_at + (2 if error else -2)):
        sync_chat.get_run(run) if error else sync_chat.cancel_run(run)
    assert traces.format_tree() == f"{RUN}[{CHAT}, {WEATHER}{error}, execute_tool unknown{error}, {RUN}{error}]"


@slow
def test_restart_stays_in_the_original_callers_trace(traces, sync_chat, backend):
    backend.reply(pause := Pause())
    backend.reply("Hi.")
    with traces.start_caller_span():
        run = sync_chat.start_run()
    assert pause.reached.wait(10)
    heartbeat.release_all_leases()
    with traces.start_caller_span("reader"), simulate_other_process():
        assert sync_chat.wait_for_run(run).status == "completed"
    assert traces.format_tree() == f"caller[{RUN}!worker_died[{CHAT}!worker_died], {RUN}[{CHAT}]], reader"


@slow
def test_a_hosted_call_is_under_its_turn(traces, sync_client, backend, hosted_tools):
    call = {"type": "code_interpreter_call", "code": SECRET, "outputs": [{"type": "logs", "logs": SECRET}]}
    backend.reply(Item({**call, "status": "completed"}), Item({**call, "status": "failed"}), Text("Half", Cut(True)))
    Chat(sync_client, tools=[{"type": "code_interpreter"}]).run_and_wait()
    tool = "execute_tool code_interpreter"
    assert traces.format_tree() == f"{RUN}!stream_cut[{CHAT}!stream_cut[{tool}, {tool}!tool_error]]"


@slow
def test_local_dashscope_tool_calls_have_spans(traces, dashscope, backend):
    backend.reply(
        Call("calculator", {"payload__input__text": SECRET}), Call("calculator", {"payload__input__text": "1"})
    )
    backend.reply("One.")
    with traces.start_caller_span():
        DashScopeChat(dashscope, SECRET, "calculator", model="test-model").stream_run()
    tool = "execute_tool calculator"
    assert traces.format_tree() == f"caller[{RUN}[{CHAT}, {tool}, {tool}, {CHAT}]]"


@slow
def test_connected_agents_are_under_their_calls(traces, agents, backend):
    def respond(request):
        should_call_agents = request["instructions"] == "top" and request["input"][-1]["type"] == "message"
        return [Call(name, {"query": SECRET}) for name in "ab"] if should_call_agents else SECRET

    backend.default = respond
    root_agent = create_connected_agent(agents, "top", *(create_connected_agent(agents, name) for name in "ab"))
    with traces.start_caller_span():
        assert run_agent(agents, root_agent).status == "completed"
    child = f"[{RUN}[chat m]]"
    assert traces.format_tree() == f"caller[{RUN}[chat m, execute_tool a{child}, execute_tool b{child}, chat m]]"


@slow
def test_a_cancel_ends_a_connected_agents_spans(traces, sync_agents, backend):
    backend.reply(Call("a", {"query": SECRET}))
    backend.reply(pause := Pause())
    run = start_agent_run(
        sync_agents, create_connected_agent(sync_agents, "top", create_connected_agent(sync_agents, "a"))
    )
    assert pause.reached.wait(10)
    sync_agents.runs.cancel(run.thread_id, run.id)
    assert traces.format_tree() == f"{RUN}[chat m, execute_tool a[{RUN}[chat m]]]"


@slow
def test_a_fallback_is_in_the_same_run(traces, sync_chat, backend):
    set_flag(100, "fallback = true", "model")
    backend.reply(HttpError(401, type=""))
    backend.reply("Hi.")
    sync_chat.run_and_wait()
    assert traces.format_tree() == f"{RUN}[chat new!HTTP 401, {CHAT}]"


@slow
def test_stored_run_on_a_legacy_service_has_spans(traces, backend):
    _, chat = create_migrated_chat(backend)
    assert chat.stream_run()[-1].data.status == "completed"
    assert (
        traces.format_tree().endswith(f"{RUN}[{CHAT}]")
        and traces.find_spans(CHAT)[-1].attributes["shim.side"] == "legacy"
    )


@slow
def test_the_gateway_continues_a_traceparent(traces, backend):
    trace_id, parent = 0xABC, 0xDEF
    with serve_in_thread(backend_url=backend.url, backend_key=BACKEND_KEY, gateway={"drain_seconds": 0}) as origin:
        headers = {"traceparent": f"00-{trace_id:032x}-{parent:016x}-01"}
        run_tool_round(Chat(create_openai_client(origin).with_options(default_headers=headers)), backend, stream=True)
        assert {span.context.trace_id for span in traces.wait_for_spans()} == {trace_id}
        backend.reply("Hi.")
        Chat(create_openai_client(origin).with_options(default_headers={"traceparent": "nonsense"})).run_and_wait()
    assert traces.format_tree(parent) == f"{RUN}[{CHAT}], {WEATHER}, {RUN}[{CHAT}]"
    assert traces.format_tree() == f"{RUN}[{CHAT}]"


@slow
def test_the_gateway_exports_its_last_spans_as_it_stops(traces, backend):
    exporter = InMemorySpanExporter()
    traces.provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=3_600_000))
    backend.reply("Hi.")
    with serve_in_thread(backend_url=backend.url, backend_key=BACKEND_KEY, gateway={"drain_seconds": 0}) as origin:
        Chat(create_openai_client(origin)).run_and_wait()
        assert (len(traces.wait_for_spans()), exporter.get_finished_spans()) == (2, ())
    assert {span.name for span in exporter.get_finished_spans()} == {RUN, CHAT}
    traces.provider.shutdown()


@slow
@pytest.mark.parametrize("method", ["on_start", "on_end"])
def test_a_processor_that_raises_breaks_no_run(traces, chat, backend, method):
    failing_processor = SpanProcessor()
    setattr(failing_processor, method, lambda *arguments, **keywords: 1 / 0)
    traces.provider.add_span_processor(failing_processor)
    assert run_tool_round(chat, backend).status == "completed"
    assert len(traces.started_spans) == 5


START_RUN_SCRIPT = """
client = shim.OpenAI(api_key="k")
threads, assistant = client.beta.threads, client.beta.assistants.create(model="m", instructions="x")
run = threads.create_and_run(assistant_id=assistant.id)
"""


@slow
def test_without_a_provider_nothing_of_opentelemetry_is_imported(backend):
    backend.reply("Hi.")
    program = f"import sys, shim{START_RUN_SCRIPT}run = threads.runs.poll(run.id, run.thread_id)\n"
    program += "print(run.status, [name for name in sys.modules if 'opentelemetry' in name])"
    assert run_python("-W", "ignore", "-c", program, OPENAI_BASE_URL=backend.url) == (0, "completed []\n")


@slow
def test_spans_of_a_run_that_finishes_during_exit_are_exported(backend):
    backend.reply(Pause(0.3), "Hi.")
    program = f"""
import shim
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
shim.OpenAI(api_key="k").beta.threads.create()
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(export.BatchSpanProcessor(export.ConsoleSpanExporter(formatter=lambda s: s.to_json(None) + "\\n")))
{START_RUN_SCRIPT}"""
    _, output = run_python("-W", "ignore", "-c", program, OPENAI_BASE_URL=backend.url)
    assert [json.loads(line)["name"] for line in output.splitlines()] == ["chat m", RUN]
