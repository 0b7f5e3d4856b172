"""Builds a store in which every string is an HTML injection payload, to test the console's escaping."""

import time
from dataclasses import replace

from shim.admin import comparison_sql
from shim.admin.comparison_sql import ComparedTurn, ModelResponse
from shim.model.content import build_text_part
from shim.model.objects import Assistant, File, Message, Run, RunError, Step, Thread, ToolCall, Usage
from shim.model.outcomes import build_outcome
from shim.store import files, outcomes
from shim.store.database import open_database
from shim.store.repository import open_repository

SCRIPT = "<script>window.hit=1</script>"
THREAD_ID, ASSISTANT_ID, COMPARISON_ID = (f'{kind}/"><x-hit>?#%' for kind in ("thread", "asst", "comparison"))
FILES = {
    "file-svg": f'<svg xmlns="http://www.w3.org/2000/svg">{SCRIPT}</svg>'.encode(),
    "file-html": f"<!doctype html>{SCRIPT}".encode(),
}
CROSS_ORIGIN_URL = "http://127.0.0.1:9/outside"
PAYLOAD_NAMES_BY_PAGE = {
    "thread": [
        "key", "value", "question", "answer", "role", "refusal", "title", "quote", "filename", "function", "arguments",
        "output", "logs", "found", "passage", "error", "side", "model", "real", "instructions", "reason",
    ],
    "assistant": ["name", "model", "description", "instructions"],
    "comparison": ["side", "model", "question", "answer", "function", "arguments", "error", "note"],
}  # fmt: skip


def build_payload(name):
    return f"{name}\"'></textarea></title><x-hit><img src={CROSS_ORIGIN_URL} onerror=hit=1>{SCRIPT}{{{{7*7}}}}&amp;"


def populate_store(store_url):
    now = time.time() - 5
    metadata, ids = {build_payload("key"): build_payload("value")}, {"thread_id": THREAD_ID, "created_at": now}
    run_fields = {**ids, "assistant_id": ASSISTANT_ID, "expires_at": now + 1}
    options = {"model": build_payload("model"), "instructions": build_payload("instructions"), "metadata": metadata}
    tools = [{"type": "function", "function": {"name": "f", "description": build_payload("tool"), "strict": False}}]
    urls = [
        "javascript:window.hit=1",
        " javascript:hit=1",
        "data:text/html," + SCRIPT,
        "//127.0.0.1:9/",
        CROSS_ORIGIN_URL + '"onfocus="hit=1',
    ]
    annotations = [
        {
            "type": "url_citation",
            "text": build_payload("marker"),
            "url_citation": {"url": url, "title": build_payload("title")},
        }
        for url in urls
    ]
    annotations += [
        {"type": "file_citation", "file_citation": {"file_id": "file-html", "quote": build_payload("quote")}}
    ]
    annotations += [
        {"type": "file_path", "start_index": "x", "file_path": {"file_id": "file-svg"}},
        {"type": build_payload("unknown")},
    ]
    content = [
        {"type": "text", "text": {"value": build_payload("answer") + "w" * 300, "annotations": annotations}},
        {"type": "image_file", "image_file": {"file_id": "file-svg"}},
        {"type": "image_url", "image_url": {"url": CROSS_ORIGIN_URL}},
        {"type": "refusal", "refusal": build_payload("refusal")},
    ]
    call = ToolCall(
        id=build_payload("call"),
        name=build_payload("function"),
        arguments=build_payload("arguments"),
        output=build_payload("output"),
    )
    results = [
        {"logs": build_payload("logs")},
        {"url": urls[0]},
        {"filename": build_payload("found"), "text": build_payload("passage"), "score": 0.5},
    ]
    failed_run = Run(
        id=build_payload("run"),
        **run_fields,
        **options,
        status="failed",
        ended_at=now + 1,
        backend_name=build_payload("side"),
        model_override={"model": build_payload("real")},
        error=RunError("server_error", build_payload("error")),
        usage=Usage(1234, 56),
        first_output_at=now + 0.25,
    )
    answer = ModelResponse(
        side=build_payload("side"), model=build_payload("model"), text=build_payload("answer"), calls=[call]
    )
    turn = ComparedTurn(
        comparison_id=COMPARISON_ID,
        **ids,
        run_id=failed_run.id,
        question=build_payload("question"),
        stored=answer,
        replayed=answer,
        difference="none",
        notes=[build_payload("note")],
    )
    database = open_database(store_url)
    with open_repository(database, "", write=True) as repository:
        repository.add(
            Assistant(
                id=ASSISTANT_ID,
                created_at=now,
                name=build_payload("name"),
                description=build_payload("description"),
                tools=tools,
                **options,
            )
        )
        repository.add(Thread(id=THREAD_ID, created_at=now, metadata=metadata), messages=2)
        attachments = [{"file_id": "file-html"}]
        repository.add(
            Message(
                id="m1",
                **ids,
                role="user",
                content=[build_text_part(build_payload("question"))],
                attachments=attachments,
            )
        )
        repository.add(
            Step(
                id="s",
                run_id=failed_run.id,
                **run_fields,
                calls=[call, ToolCall(id="c", type=build_payload("type"), results=results)],
            )
        )
        repository.add(
            Message(
                id="m2",
                **ids,
                role=build_payload("role"),
                content=content,
                status="incomplete",
                incomplete_reason=build_payload("reason"),
            )
        )
        repository.add(failed_run)
        # A read through the API would expire this run.
        repository.add(Run(id="run_abandoned", **run_fields, model="m", status="in_progress"))
        outcomes.add_outcome(repository, build_outcome(failed_run))
        comparison_sql.add_compared_turn(repository, turn)
        comparison_sql.add_compared_turn(
            repository, replace(turn, replayed=replace(answer, error=build_payload("error")), difference="error")
        )
        for id, data in FILES.items():
            file = File(id=id, **ids, filename=build_payload("filename") + "\r\nx: y", size=len(data))
            files.write_chunk(repository, file, 0, data)
            repository.add(file)
    database.close()
