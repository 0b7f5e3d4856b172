"""Tests that the hosted and the emulated versions of `file_search` and `code_interpreter` must both pass."""

import pytest

import shim
from shim.testing import Annotation, Call, Item, Text
from tests.support.app import WEATHER_TOOL, Chat, get_event_names, get_required_tool_calls, get_text_deltas
from tests.support.blocking import create_recording_handler, get_callback_arguments
from tests.support.dashscope_app import DashScopeChat, get_event_payloads
from tests.support.hosted import PNG, HostedTools, build_container_file_citation
from tests.support.sandbox import pandas_sandbox_setting, sandbox_setting  # noqa: F401
from tests.support.tools import CODE_INTERPRETER_TOOLS, DOCUMENT_TEXT, FILE_SEARCH_TOOLS

INCLUDE_CONTENT = {"extra_query": {"include[]": "step_details.tool_calls[*].file_search.results[*].content"}}
LINK = "sandbox:/mnt/data/out.csv"
TOOL_STEP_EVENTS = ["run.step.created", "run.step.in_progress", "run.step.delta", "run.step.completed"]
MESSAGE_EVENTS = ["run.step.created", "run.step.in_progress", "message.created", "message.in_progress", "message.delta"]
EXPECTED_EVENTS = ["run.created", "run.queued", "run.in_progress", *TOOL_STEP_EVENTS, *MESSAGE_EVENTS]
EXPECTED_EVENTS += ["message.completed", "run.step.completed", "run.completed"]


class HostedScenario:
    """The scripted backend executes the tools."""

    def __init__(self, backend):
        self.backend, self.hosted = backend, HostedTools(backend)

    def upload_file(self, client, name, content):
        return f"file-{name}"

    def script_search(self, query, file_id, text_before, text_after, next_items=()):
        results = [{"file_id": file_id, "filename": "notes.txt", "score": 0.5, "text": DOCUMENT_TEXT, "attributes": {}}]
        search = Item({"type": "file_search_call", "status": "completed", "queries": [query], "results": results})
        citation = Annotation({"type": "file_citation", "file_id": file_id, "filename": "notes.txt"})
        self.backend.reply(search, *(next_items or [Text(text_before, citation, text_after)]))

    def script_code(self, code, text, logs="", chart=False, written=None):
        outputs = [{"type": "logs", "logs": logs}] * bool(logs)
        outputs += [{"type": "image", "url": "data:image/png;base64,iVBORw0KGgo="}] * chart
        item = {"type": "code_interpreter_call", "status": "completed", "code": code, "container_id": "cntr_1"}
        self.hosted.downloads["out.csv"] = written
        links = (
            [build_container_file_citation("out.csv", text.index(LINK), text.index(LINK) + len(LINK))]
            if written
            else []
        )
        self.backend.reply(Item({**item, "outputs": outputs}), Text(text, "", *links))


class EmulatedScenario:
    """The scripted backend hosts no tool, and only simulates the model."""

    def __init__(self, backend):
        self.backend, backend.hosted = backend, False

    def upload_file(self, client, name, content):
        return client.files.create(file=(name, content.encode()), purpose="assistants").id

    def script_search(self, query, file_id, text_before, text_after, next_items=()):
        self.backend.reply(Call("file_search", {"query": query}))
        self.backend.reply(*(next_items or [Text(text_before + "[do", "c1]" + text_after)]))

    def script_code(self, code, text, **effects):
        self.backend.reply(Call("code_interpreter", {"code": code}))
        self.backend.reply(Text(text, ""))


@pytest.fixture(params=[HostedScenario, EmulatedScenario])
def scenario(request, backend):
    return request.param(backend)


class TestFileSearch:
    @pytest.fixture
    def chat(self, client, scenario):
        chat = Chat(client, question=None, tools=[*FILE_SEARCH_TOOLS, WEATHER_TOOL])
        chat.file_id = scenario.upload_file(client, "notes.txt", DOCUMENT_TEXT)
        chat.add_message("The door code?", attachments=[{"file_id": chat.file_id, "tools": FILE_SEARCH_TOOLS}])
        return chat

    def test_events_steps_and_citations(self, chat, scenario):
        scenario.script_search("door code", chat.file_id, "It is 7391", ". 🌮")
        events = chat.stream_run(**INCLUDE_CONTENT)
        assert (get_event_names(events), get_text_deltas(events)) == (
            EXPECTED_EVENTS,
            ["It is 7391", "【2:0†notes.txt】", ". 🌮"],
        )
        (call,) = chat.list_steps(events[-1].data, **INCLUDE_CONTENT)[0].step_details.to_dict(warnings=False)[
            "tool_calls"
        ]
        (result,) = call["file_search"]["results"]
        assert 0 < result.pop("score") <= 1 and call["type"] == "file_search"
        content = [{"type": "text", "text": DOCUMENT_TEXT}]
        assert result == {"file_id": chat.file_id, "file_name": "notes.txt", "attributes": {}, "content": content}
        text = chat.get_newest_message().content[0].text
        (annotation,) = text.annotations
        assert text.value[annotation.start_index : annotation.end_index] == annotation.text == "【2:0†notes.txt】"
        assert annotation.file_citation.file_id == chat.file_id

    def test_the_next_run_is_sent_neither_results_nor_markers(self, chat, scenario, backend):
        scenario.script_search("door code", chat.file_id, "It is there", ".")
        chat.run_and_wait()
        chat.assert_usable(backend)
        sent = str(backend.requests[-1].body["input"])
        assert "It is there." in sent and "7391" not in sent

    def test_only_the_app_function_requires_action(self, chat, scenario):
        scenario.script_search("door code", chat.file_id, "", "", next_items=[Call("get_weather")])
        assert [call.function.name for call in get_required_tool_calls(chat.run_and_wait())] == ["get_weather"]


@pytest.mark.slow
class TestCodeInterpreter:
    @pytest.fixture
    def chat(self, create_client, scenario, sandbox_setting):  # noqa: F811
        return Chat(create_client(sandbox=sandbox_setting), tools=CODE_INTERPRETER_TOOLS)

    def test_events_code_and_logs(self, chat, scenario):
        code = 'x = "é🌮\\n"\nprint(6 * 7)'
        scenario.script_code(code, "It is 42.", logs="42\n")
        handler = create_recording_handler(chat.client)
        run = chat.stream_with_handler(handler).get_final_run()
        assert get_event_names([event for (event,) in get_callback_arguments(handler, "on_event")]) == EXPECTED_EVENTS
        parts = [delta.code_interpreter.to_dict() for delta, _ in get_callback_arguments(handler, "on_tool_call_delta")]
        assert "".join(part.get("input", "") for part in parts) == code
        assert parts[-1] == {"outputs": [{"index": 0, "type": "logs", "logs": "42\n"}]}
        (call,) = chat.list_steps(run)[0].step_details.tool_calls
        assert call.code_interpreter.to_dict() == {"input": code, "outputs": [{"type": "logs", "logs": "42\n"}]}

    def test_linked_file_can_be_downloaded(self, chat, scenario):
        scenario.script_code("open('out.csv', 'w').write('1,2');", f"🌮 See [it]({LINK}).", written=b"1,2")
        chat.run_and_wait()
        message = chat.get_newest_message()
        text = message.content[0].text
        (link,) = text.annotations
        assert (link.type, link.text, text.value[link.start_index : link.end_index]) == ("file_path", LINK, LINK)
        assert [attachment.file_id for attachment in message.attachments] == [link.file_path.file_id]
        assert chat.client.files.content(link.file_path.file_id).content == b"1,2"
        assert chat.client.files.retrieve(link.file_path.file_id).filename == "out.csv"

    def test_pandas_reads_an_attachment_and_the_chart_precedes_the_text(
        self,
        create_client,
        scenario,
        pandas_sandbox_setting,  # noqa: F811
    ):
        chat = Chat(create_client(sandbox=pandas_sandbox_setting), question=None, tools=CODE_INTERPRETER_TOOLS)
        chat.add_message(
            "Chart it.",
            attachments=[
                {"file_id": scenario.upload_file(chat.client, "n.csv", "n\n2\n5"), "tools": CODE_INTERPRETER_TOOLS}
            ],
        )
        code = "import pandas\nn = pandas.read_csv('/mnt/data/n.csv').n\nn.plot()\nprint(n.sum())"
        scenario.script_code(code, "Here.", logs="7\n", chart=True)
        run = chat.run_and_wait()
        image, text = chat.get_newest_message().content
        logs, output = chat.list_steps(run)[0].step_details.tool_calls[0].code_interpreter.outputs
        assert (logs.logs, output.image.file_id, text.text.value) == ("7\n", image.image_file.file_id, "Here.")
        assert chat.client.files.content(image.image_file.file_id).content[:8] == PNG[:8]

    def test_dashscope_streams_the_arguments_and_the_output(self, dashscope, scenario, sandbox_setting):  # noqa: F811
        if isinstance(scenario, EmulatedScenario):
            shim.install(sandbox=sandbox_setting, profile={"hosted_tools": []})
        scenario.script_code("print(6 * 7)", "It is 42.", logs="42\n")
        steps = get_event_payloads(
            DashScopeChat(dashscope, tools=CODE_INTERPRETER_TOOLS).stream_run(), "run.step.delta"
        )
        calls = [data.delta.step_details.tool_calls[0]["code_interpreter"] for data in steps]
        assert ["".join(call[key] for call in calls) for key in ("arguments", "output")] == [
            "```py\nprint(6 * 7)\n```",
            "42\n",
        ]
