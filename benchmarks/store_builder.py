"""Generates the data for large_store.py: import files, a realistic store, and a store that contains only threads.

As a script, builds the realistic store. Usage: store_builder.py SQLITE_PATH
"""

import csv
import json
import random
import sys
import time
import uuid
from dataclasses import replace

from latency import TEXT

from shim.admin import comparison_sql
from shim.admin.comparison_sql import ComparedTurn, ModelResponse
from shim.model.content import build_text_part
from shim.model.objects import Assistant, Message, Run, RunError, Step, Thread, Usage
from shim.model.outcomes import build_outcome
from shim.store import bulk, schema
from shim.store.database import open_database
from shim.store.documents import dump_document
from shim.store.outcomes import build_outcome_row
from shim.store.repository import open_repository

TURN_COUNT = 500_000
"""Each turn has two messages."""
TURNS_PER_THREAD = 10
LONG_THREAD_ID, LONG_THREAD_TURN_COUNT = "thread_long", 49_500
HISTORY_SECONDS = 90 * 86400
THREAD_COUNTS_BY_TENANT = {"small": 1000, "large": 1_000_000}
RARE_WORD = "Zeppelin"
"""Occurs only in the oldest thread, as does the metadata `customer=0`."""

SENTENCE = "the invoice for March was sent twice and one charge is still open so please refund it to my card"
RUN_ERRORS = [
    RunError("rate_limit_exceeded", "Rate limit is exceeded. Try again in 20 seconds."),
    RunError("server_error", "Sorry, something went wrong. The backend dropped the connection."),
    RunError("invalid_prompt", "The backend returned HTTP 400 (content_filter): The prompt was filtered."),
]


def generate_import_rows():
    for index in range(2 * TURN_COUNT):
        if index < 2 * LONG_THREAD_TURN_COUNT:
            thread_id = LONG_THREAD_ID
        elif index % (2 * TURNS_PER_THREAD) == 0:
            thread_id = f"thread_{uuid.uuid4().hex[:24]}"
        role = ("user", "assistant")[index % 2]
        yield {"thread_id": thread_id, "role": role, "content": f"{TEXT}{index}", "created_at": 1_740_000_000 + index}


def write_csv(file):
    writer = csv.writer(file)
    writer.writerow(["thread_id", "role", "content", "created_at"])
    writer.writerows(row.values() for row in generate_import_rows())


def write_json(file):
    for index, row in enumerate(generate_import_rows()):
        content = [{"type": "text", "text": {"value": row["content"], "annotations": []}}]
        message = {**row, "id": f"msg_{uuid.uuid4().hex[:24]}", "object": "thread.message", "content": content}
        file.write(("," if index else "[") + json.dumps({**message, "run_id": None, "attachments": [], "metadata": {}}))
    file.write("]")


def build_turn(rng, thread_id, index, now):
    """Returns the rows of a user message, its run and a second message, and the run itself. 2% of runs fail."""

    def build_message(role, **fields):
        text = " ".join(rng.choices(SENTENCE.split(), k=40)) + (f" {RARE_WORD}" if index == 0 else "")
        id = f"msg_{role}{index:020}"
        return Message(id=id, thread_id=thread_id, created_at=now, role=role, content=[build_text_part(text)], **fields)

    error = rng.choice(RUN_ERRORS) if rng.random() < 0.02 else None
    common = {"thread_id": thread_id, "assistant_id": f"asst_{index % 20}", "created_at": now, "expires_at": now + 600}
    run = Run(
        id=f"run_{index:024}",
        **common,
        model="gpt-4o",
        instructions="You answer billing questions.",
        status="failed" if error else "completed",
        error=error,
        backend_name="successor" if rng.random() < index / TURN_COUNT else "default",
        first_output_at=None if error else now + rng.lognormvariate(-0.7, 0.4),
        ended_at=now + 2,
        usage=Usage(900, 60, 512),
    )
    rows = [bulk.Row(run.id, "run", None, dump_document(run)), bulk.build_message_row(build_message("user"))]
    if error:  # The user resends the message, so every turn has two.
        second_message = replace(build_message("user"), id=f"msg_again{index:020}")
    else:
        second_message = build_message("assistant", run_id=run.id)
        step = Step(id=f"step_{index:024}", run_id=run.id, **common, status="completed", message_id=second_message.id)
        rows.append(bulk.Row(step.id, step.type, run.id, dump_document(step)))
    return [*rows, bulk.build_message_row(second_message)], run


def build_realistic_store(path):
    """Creates a SQLite store at `path` with 90 days of threads, runs, steps, failures and outcomes."""
    database, rng = open_database(f"sqlite:///{path}"), random.Random(0)
    start_time, seconds_per_turn = time.time() - HISTORY_SECONDS, HISTORY_SECONDS / TURN_COUNT
    with open_repository(database, "", write=True) as repository:
        repository.add(
            *(Assistant(id=f"asst_{n}", created_at=start_time, model="gpt-4o", name=f"Billing {n}") for n in range(20))
        )
    first_turns = range(0, TURN_COUNT - LONG_THREAD_TURN_COUNT + 1, TURNS_PER_THREAD)
    for offset in range(0, len(first_turns), 2000):
        threads, runs = [], []
        for first_turn in first_turns[offset : offset + 2000]:
            is_long = first_turn == first_turns[-1]
            id = LONG_THREAD_ID if is_long else f"thread_{first_turn:024}"
            indexes = range(first_turn, TURN_COUNT if is_long else first_turn + TURNS_PER_THREAD)
            turns = [build_turn(rng, id, index, start_time + index * seconds_per_turn) for index in indexes]
            metadata = {"customer": str(first_turn // TURNS_PER_THREAD), "plan": "pro"}
            thread = Thread(id=id, created_at=start_time + first_turn * seconds_per_turn, metadata=metadata)
            threads.append(bulk.ThreadRows(id, dump_document(thread), None, [row for rows, _ in turns for row in rows]))
            runs += [run for _, run in turns]
        with open_repository(database, "", write=True) as repository:
            bulk.insert_threads(repository, threads)
            repository.connection.execute(
                schema.outcomes.insert(), [build_outcome_row("", build_outcome(run)) for run in runs]
            )
    database.close()


def add_comparisons(store_url):
    """Adds 10 comparisons of 500 turns each."""
    answer = ModelResponse(side="default", model="gpt-4o", text=SENTENCE * 3)
    database = open_database(store_url)
    with open_repository(database, "", write=True) as repository:
        for index in range(5000):
            turn = ComparedTurn(
                comparison_id=f"comparison_{index // 500}",
                thread_id=LONG_THREAD_ID,
                run_id=f"run_{index}",
                created_at=time.time(),
                question="Why?",
                stored=answer,
                replayed=answer,
                difference="none",
            )
            comparison_sql.add_compared_turn(repository, turn)
    database.close()


def build_thread_row(tenant, index):
    """Returns a row of the threads table. The first 30% have the same `created_at`, and 60% to 90% are deleted."""
    fraction, id = index / THREAD_COUNTS_BY_TENANT[tenant], f"thread_{index}"
    created_at = 1.7e9 + (index if fraction > 0.3 else 0)
    document = None if 0.6 <= fraction < 0.9 else f'{{"id": "{id}", "created_at": {created_at}}}'
    owner = "rare" if index == 1 else ("caller", "other", "other", None)[index % 4]
    return {"tenant": tenant, "id": id, "doc": document, "owner": owner, "created_at": created_at}


def add_empty_threads(database):
    """Adds threads without messages, as many as `THREAD_COUNTS_BY_TENANT` specifies."""
    with database.transaction(write=True) as connection:
        for tenant, thread_count in THREAD_COUNTS_BY_TENANT.items():
            for offset in range(0, thread_count, 1000):
                rows = [build_thread_row(tenant, index) for index in range(offset, offset + 1000)]
                connection.execute(schema.threads.insert(), rows)
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql("ANALYZE")


if __name__ == "__main__":
    build_realistic_store(sys.argv[1])
