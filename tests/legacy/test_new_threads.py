"""A thread that is created on the legacy service through shim has a backup, with no rescue."""

import openai
import pytest

import shim
from shim.testing import HttpError, Raw
from tests.support.rollout import RUNS_PATH_PATTERN, create_legacy_chat, end_rollout, run_turn, set_flag

QUESTION = {"role": "user", "content": "q1"}


@pytest.mark.parametrize("flag", [(0, ""), (100, 'deny = { metadata = { plan = "free" } }')])
@pytest.mark.parametrize("method", ["create", "create_and_run", "create_and_stream", "additional_messages"])
def test_thread_outlasts_the_service(backend, flag, method):
    service, chat = create_legacy_chat(backend)
    set_flag(*flag)
    threads, assistant_id = chat.client.beta.threads, chat.assistant.id
    thread = {"messages": [QUESTION], "metadata": {"plan": "free"}}
    if method == "create":
        chat.id = threads.create(**thread).id
    elif method == "create_and_run":
        chat.id = threads.create_and_run(assistant_id=assistant_id, thread=thread).thread_id
    elif method == "create_and_stream":
        chat.id = list(threads.create_and_run(assistant_id=assistant_id, thread=thread, stream=True))[-1].data.thread_id
    else:
        chat.id = threads.create(metadata=thread["metadata"]).id
        threads.runs.create(chat.id, assistant_id=assistant_id, additional_messages=[QUESTION])
    expected_texts = service.get_transcript(chat.id)
    service.shut_down()
    end_rollout()
    assert chat.get_transcript() == expected_texts == ["q1", "old saw 1"][: 1 if method == "create" else 2]
    assert threads.retrieve(chat.id).metadata == {"plan": "free"}
    assert run_turn(chat) == f"new saw {len(expected_texts) + 1}"


@pytest.mark.parametrize("chunk_size", [1, 7, 50, 100_000])
def test_stream_announces_the_end_of_a_run_only_after_its_backup(backend, chunk_size):
    service, chat = create_legacy_chat(backend)
    chat.add_message("q1")

    def stream_in_chunks(request, thread_id):
        content = b"".join(frame.data for frame in service.create_run(request.body, thread_id))
        return [Raw(content[index : index + chunk_size]) for index in range(0, len(content), chunk_size)]

    backend.on("POST", RUNS_PATH_PATTERN, stream_in_chunks)
    with chat.client.beta.threads.runs.create(chat.id, assistant_id=chat.assistant.id, stream=True) as stream:
        assert "thread.run.completed" in (event.event for event in stream)
        service.shut_down()
        end_rollout()
        assert chat.get_transcript() == ["q1", "old saw 1"]


def test_reading_a_finished_run_repairs_a_backup_that_lacks_it(backend):
    service, chat = create_legacy_chat(backend)
    chat.add_message("q1")
    service.intercept = lambda request: request.method == "GET" and HttpError(500)
    run = chat.stream_run()[-1].data
    service.intercept = lambda request: None
    chat.get_run(run)
    request_count = len(backend.requests)
    chat.get_run(run)
    assert len(backend.requests) == request_count + 1
    end_rollout()
    assert chat.get_transcript() == ["q1", "old saw 1"]


def test_service_decides_whether_another_key_reaches_an_unmoved_thread(backend):
    service, chat = create_legacy_chat(backend)
    run_turn(chat, "q1")
    other_threads = shim.OpenAI(base_url=backend.url, api_key="other").beta.threads
    other_threads.messages.create(chat.id, role="user", content="q2")
    assert len(other_threads.messages.list(chat.id).data) == 3
    service.shut_down()
    end_rollout()
    with pytest.raises(openai.PermissionDeniedError, match="another API key"):
        other_threads.messages.list(chat.id)
    assert chat.get_transcript() == ["q1", "old saw 1"]
