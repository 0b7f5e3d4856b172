"""Wrote the stores, exports and answers in this folder. It runs against a checkout of ed3ba29, and no other.

    PYTHONPATH=CHECKOUT TEST_POSTGRES_URL=postgresql://... python tests/store/version_1/write.py

It needs that checkout's `test` extra, pg_dump and a free PORT. No test imports it. If a test of these files fails, a
user's store would fail too: mend the code, and leave the files as they are.

The same program runs once on SQLite and once on PostgreSQL. Ids are seeded and the clock moves only when told to, so
both must give the same exports and answers, and one copy of those serves both.
"""

import base64
import json
import multiprocessing
import os
import random
import re
import shutil
import sqlite3
import subprocess
import tempfile
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import dashscope
import openai
import psycopg
import time_machine
from shim.dialects.dashscope import shapes
from shim.doors import file_links
from tests.support.old_service import OldService

import shim
from shim import dashscope_sdk
from shim.engine import keeper
from shim.model import ids
from shim.store.database import open_database
from shim.testing import Backend, Call, Fail, HttpError, Incomplete, Item, Pause, Reasoning, Text, script, server
from tests.support.app import WEATHER, Chat, eventually, until
from tests.support.commands import shim_command
from tests.support.dashscope_app import DashScopeChat
from tests.support.gateway import in_thread
from tests.support.hosted import PNG, Hosted, cite, cite_file, search

HERE = Path(__file__).absolute().parent
PORT = 18431
URL = f"http://127.0.0.1:{PORT}/v1"
START = 1_780_000_000.25
KEYS = {"first": "sk-first-key", "other": "sk-other-key", "dashscope": "sk-dashscope-key", "second": "sk-second-key"}
EXPORTS = {"": "export.jsonl", "second": "export_second.jsonl"}
SEARCH_TEXT = "include[]=step_details.tool_calls[*].file_search.results[*].content"
CODE, SEARCH = {"type": "code_interpreter"}, {"type": "file_search"}
FORK = multiprocessing.get_context("fork")


class OldServiceWithCode(OldService):
    """Runs code before it answers a question that starts with "code"."""

    def _answer(self, body, run, events, text):
        if self.transcript(run["thread_id"])[-1].startswith("code"):
            call = {"id": "call_code", **CODE, "code_interpreter": {"input": "1", "outputs": []}}
            step = self._new("step", "thread.run.step", step_details={"type": "tool_calls", "tool_calls": [call]})
            events = [*events, ("thread.run.step.created", step), ("thread.run.step.completed", step)]
        return super()._answer(body, run, events, text)


def seed(name):
    ours, backends = random.Random(f"shim {name}"), random.Random(f"backend {name}")
    ids.secrets = SimpleNamespace(token_bytes=ours.randbytes)
    shapes.uuid = SimpleNamespace(uuid4=lambda: uuid.UUID(bytes=ours.randbytes(16), version=4))
    script.secrets = SimpleNamespace(token_hex=lambda size: backends.randbytes(6).hex())


def with_usage_details(parts, request):
    for action in script.perform(parts, request):
        if isinstance(action, dict) and (usage := action.get("response", {}).get("usage")):
            usage.update(input_tokens_details={"cached_tokens": 2}, output_tokens_details={"reasoning_tokens": 1})
        yield action


def connect(key="first", **settings):
    return shim.OpenAI(base_url=URL, api_key=KEYS[key], max_retries=0, **settings)


def attach(file_id, tool):
    return [{"file_id": file_id, "tools": [tool]}]


class Writer:
    def __init__(self, clock):
        self.clock = clock
        self.backend = Backend(port=PORT)
        self.hosted = Hosted(self.backend)
        self.old = OldServiceWithCode(self.backend)
        self.ids = {}
        self.threads = {key: [] for key in KEYS}
        answer = self.backend.answer
        self.backend.answer = lambda request: (clock.shift(1.125), answer(request))[1]

    def keep(self, name, chat, key="first"):
        self.ids[f"{name}_thread"], self.ids[f"{name}_assistant"] = chat.id, chat.assistant.id
        self.threads[key].append(chat.id)
        return chat

    def run(self, chat, *reply, status="completed", **options):
        self.clock.shift(2)
        if reply:
            self.backend.reply(*reply)
        run = chat.stream(**options)[-1].data
        assert run.status == status, run
        self.clock.shift(2)
        return run

    def write(self):
        for part in (self.options, self.tools, self.endings, self.dashscope, self.rollout, self.gateway, self.killed):
            part()
        assert not any(request.refusal for request in self.backend.requests)

    def options(self):
        """Every option of an assistant and of a run, deletions, and a tool round that stays open."""
        client = connect(run_expiry=100 * 365 * 86400)
        client.beta.assistants.update("asst_declared", instructions="Updated through the API.")
        client.post("/assistants/asst_declared-dashscope", body={"name": "已更新"}, cast_to=object)
        self.ids["deleted_assistant"] = client.beta.assistants.create(model="test-model").id
        client.beta.assistants.delete(self.ids["deleted_assistant"])
        self.ids["other_assistant"] = connect("other").beta.assistants.create(model="test-model", name="Other key").id
        self.ids["deleted_thread"] = client.beta.threads.create(messages=[{"role": "user", "content": "Gone."}]).id
        client.beta.threads.delete(self.ids["deleted_thread"])

        options = {"temperature": 0.5, "top_p": 0.9, "reasoning_effort": "high", "response_format": "auto"}
        described = {
            "name": "Weather",
            "description": "Forecasts.",
            "instructions": "Be brief.",
            "metadata": {"a": "b"},
        }
        chat = self.keep("open", Chat(client, None, model="mapped-model", **options, **described))
        client.beta.threads.update(chat.id, metadata={"text": "It's \\ \"100%\" 🌮\n'quoted';"})
        question = chat.say("Forget this.")
        run = self.run(chat, Call("get_weather", {"city": "Forgotten"}), status="requires_action")
        self.backend.reply(Reasoning(), Text("Noted.", phase="final_answer"))
        list(chat.submit(run, stream=True))
        chat.messages.delete(question.id, thread_id=chat.id)
        self.ids["deleted_message"] = question.id
        pictures = [
            {"type": "image_url", "image_url": {"url": "https://example.com/sky.png", "detail": "low"}},
            {"type": "image_file", "image_file": {"file_id": "file-sky"}},
        ]
        chat.say([{"type": "text", "text": "Oslo and Lima?"}, *pictures], metadata={"from": "web"})
        self.ids["open_run"] = self.run(
            chat,
            Reasoning(),
            Call("get_weather", {"city": "Oslo"}),
            Call("get_weather", {"city": "Lima"}),
            status="requires_action",
            metadata={"trace": "1"},
            additional_instructions="Use Celsius.",
            tool_choice={"type": "function", "function": {"name": "get_weather"}},
            parallel_tool_calls=False,
            truncation_strategy={"type": "last_messages", "last_messages": 9},
            max_prompt_tokens=40_000,
            max_completion_tokens=3000,
            response_format={"type": "json_schema", "json_schema": {"name": "w", "schema": {"type": "object"}}},
        ).id

    def tools(self):
        """File search and code interpreter, with a container, a chart, a table and an attachment that waits."""
        client = connect()
        ranked = {**SEARCH, "file_search": {"max_num_results": 3, "ranking_options": {"score_threshold": 0.25}}}
        resources = {"code_interpreter": {"file_ids": ["file-a"]}, "file_search": {"vector_store_ids": ["vs_shared"]}}
        chat = self.keep("tools", Chat(client, None, tools=[CODE, ranked], tool_resources=resources))
        chat.say("What is for lunch?", attachments=attach("file-menu", SEARCH))
        self.backend.default = lambda request: [Reasoning(), search(request), Text("Tacos 🌮", cite(), ".")]
        self.run(chat, include=[SEARCH_TEXT.partition("=")[2]])
        chat.say("Plot it.", attachments=attach("file-data", CODE))
        self.hosted.downloads = {"out.csv": b"a,b\n1,2\n\x00\xff"}
        path = "sandbox:/mnt/data/out.csv"
        answer = Text(
            "See [it](",
            f"{path}).",
            cite_file("chart.png", container="cntr_2"),
            cite_file("out.csv", 9, 9 + len(path), "cntr_2"),
        )
        self.backend.default = lambda request: self.hosted.code(request, answer, chart=True)
        self.run(chat)
        self.backend.default = None
        self.ids["chart"], self.ids["table"] = (
            chat.newest().content[0].image_file.file_id,
            chat.newest().attachments[0].file_id,
        )
        chat.say("And this one.", attachments=attach("file-later", SEARCH))

    def endings(self):
        """A run with resources of its own, refused reasoning, and each way in which a run can end badly."""
        client = connect()
        chat = Chat(client, None, tools=[CODE])
        self.backend.reply(Reasoning(), Text("No.", refusal=True))
        events = client.beta.threads.create_and_run(
            assistant_id=chat.assistant.id,
            thread={"messages": [{"role": "user", "content": "Go."}]},
            tool_resources={"code_interpreter": {"file_ids": ["file-own"]}},
            stream=True,
        )
        client.beta.threads.delete(chat.id)
        chat.id = list(events)[-1].data.thread_id
        self.keep("endings", chat)
        self.backend.reply(HttpError(400, "The encrypted content could not be verified."))
        self.run(chat, Text("Cut sh"), Incomplete(), status="incomplete", max_completion_tokens=256)
        failed = Item({"type": "code_interpreter_call", "status": "failed", "code": "1/0", "outputs": []})
        self.run(
            chat,
            failed,
            Call("get_weather"),
            Fail("rate_limit_exceeded", "Slow down."),
            status="failed",
            tools=[CODE, WEATHER],
        )
        chat.cancel(self.run(chat, Call("get_weather"), status="requires_action", tools=[WEATHER]))
        run = self.run(chat, Call("get_weather"), status="requires_action", tools=[WEATHER])
        self.clock.shift(700)
        assert chat.get(run).status == "expired"

    def dashscope(self):
        """The plugins, among them a drawing that is kept in the store and has a link."""
        shim.install(backend_url=URL)
        options = {"top_k": 3, "max_tokens": 500, "file_ids": ["file-b"], "metadata": {"n": 1}}
        rag = {"type": "rag", "prompt_ra": {"pipeline_id": ["kb1"]}}
        plugins = ("calculator", "quark_search", "text_to_image")
        chat = self.keep(
            "dashscope", DashScopeChat(dashscope, "算一算，画猫", *plugins, tools=[rag], **options), "dashscope"
        )
        sources = [{"type": "url", "url": "https://example.com/cat"}]
        self.backend.reply(
            Item({"type": "web_search_call", "status": "completed", "action": {"query": "猫", "sources": sources}}),
            Reasoning(),
            Call("calculator", {"payload__input__text": "6*7"}),
            Call("text_to_image", {"prompt": "猫"}),
        )
        self.backend.reply(
            Item({"type": "image_generation_call", "result": base64.b64encode(PNG + b" of a cat").decode()})
        )
        self.backend.reply("四十二。")
        assert chat.stream()[-1][1].status == "completed"
        shim.uninstall()

    def rollout(self):
        """A thread that began on an old service, ran on both sides, and has changes that the service has yet to get."""
        chat = self.keep("moved", Chat(connect(rollout=0), "First.", tools=[], instructions="From the old service."))
        self.run(chat)
        first = chat.messages.list(chat.id, order="asc").data[0]
        chat.client = connect(rollout={"percent": 100, "fallback": True})
        chat.say("Second.")
        self.run(chat, "New side.")
        chat.say("code it")
        self.run(chat, HttpError(500))
        chat.client, chat.assistant = connect(rollout=0), SimpleNamespace(id="asst_declared")
        chat.say("call it")
        list(chat.submit(self.run(chat, status="requires_action"), stream=True))
        chat.messages.delete(first.id, thread_id=chat.id)
        chat.client.beta.threads.update(chat.id, metadata={"pending": "yes"})
        chat.say("Not copied yet.")
        self.run(Chat(connect(rollout=0), "Only ever there.", tools=[]))

    def gateway(self):
        """A second tenant, with a file on the backend that the gateway knows to be its own."""
        os.environ["SECOND_KEY"] = KEYS["second"]
        self.backend.on("POST", "/v1/files", lambda request: {"id": "file-uploaded"})
        tenants = {"second": {"key_envs": "SECOND_KEY"}}
        with in_thread(backend_url=URL, backend_key="sk-backend-key", gateway={"tenants": tenants}) as origin:
            client = openai.OpenAI(base_url=f"{origin}/v1", api_key=KEYS["second"])
            self.ids["uploaded"] = client.files.create(file=("a.txt", b"a"), purpose="assistants").id
            self.run(self.keep("second", Chat(client, "Whose am I?", tools=[]), "second"), "The second tenant's.")

    def killed(self):
        """Two streams whose process is killed. One of the runs is then cancelled, with nobody left to end it."""
        chats = [self.keep(name, Chat(connect(), tools=[])) for name in ("killed", "cancelling")]
        for _ in chats:
            self.backend.reply(Text("Half", Pause()))

        def stream():
            seed("killed")
            keeper.TICK_SECONDS, keeper.RENEW_SECONDS = 0.05, 0
            streams = []
            for chat in chats:
                chat.client = connect()
                streams.append(chat.start(stream=True))
                until(streams[-1], "thread.message.delta")
            time.sleep(60)

        def drafts():
            with open_database(os.environ["SHIM_STORE"]).transaction(write=False) as connection:
                return str(connection.exec_driver_sql("select draft from shim_runs").all()).count("Half")

        process = FORK.Process(target=stream)
        process.start()
        try:
            eventually(lambda: drafts() == 2)
        finally:
            process.kill()
            process.join()
        assert chats[1].cancel(chats[1].runs.list(chats[1].id).data[0]).status == "cancelling"

    def answers(self):
        """Each key's GETs. An object in a list is left out on its own, once it is seen to be the same there."""
        shim.install()
        found = {}
        for key, threads in self.threads.items():
            found[key] = answers = {}
            client = connect(key, **({"tenant": key} if key == "second" else {}))

            def get(path, key=key, client=client):
                if key != "dashscope":
                    return client.get(path, cast_to=object)
                answer = dashscope_sdk.get(path[1:])
                assert answer.pop("status_code") == 200 and answer.pop("request_id")
                return answer

            def listed(path, query="", answers=answers, get=get):
                answers[path + query] = page = get(path + query)
                assert not page["has_more"]
                assert all(get(f"{path}/{one['id']}{query}") == one for one in page["data"])
                return page["data"]

            listed("/assistants")
            for id in threads:
                answers[f"/threads/{id}"] = get(f"/threads/{id}")
                listed(f"/threads/{id}/messages")
                for run in listed(f"/threads/{id}/runs"):
                    query = f"?{SEARCH_TEXT}" if id == self.ids["tools_thread"] else ""
                    listed(f"/threads/{id}/runs/{run['id']}/steps", query)
                answers[f"history {id}"] = shim.history(dashscope if key == "dashscope" else client, id)
        exported = map(json.loads, Path(EXPORTS[""]).read_text().splitlines())
        for id in (record["value"]["id"] for record in exported if record["object"] == "shim.file"):
            found["first"][f"/files/{id}"] = connect().get(f"/files/{id}", cast_to=object)
            found["first"][f"content {id}"] = base64.b64encode(connect().files.content(id).content).decode()
        return found


def command(tenant, *arguments):
    os.environ["SHIM_TENANT"] = tenant
    status, output = shim_command(*arguments)
    del os.environ["SHIM_TENANT"]
    assert status == 0, output
    return output


def write(store, folder, save):
    """The store is saved before it is read, because a read ends the runs that have lost their process."""
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    shutil.copy(HERE / "shim.toml", folder)
    os.environ["SHIM_STORE"] = store
    dashscope.api_key, dashscope.base_http_api_url = KEYS["dashscope"], URL.replace("/v1", "/api/v1")
    seed("main")
    server.perform = with_usage_details
    file_links._port = lambda database, pid: PORT
    with time_machine.travel(START, tick=False) as clock:
        writer = Writer(clock)
        writer.write()
        save(store)
        for tenant, name in EXPORTS.items():
            command(tenant, "export", name)
        clock.shift(30)
        status = {tenant: json.loads(command(tenant, "status", "--json")) for tenant in EXPORTS}
        recorded = {
            "setting": {"url": URL, "read_at": time.time(), "keys": KEYS},
            "ids": writer.ids,
            "status": status,
            "old_service": {name: getattr(writer.old, name) for name in ("assistants", "threads", "messages", "runs")},
            **writer.answers(),
        }
    return {"answers.json": compact(recorded), **{name: Path(name).read_text() for name in EXPORTS.values()}}


def compact(sections):
    """One answer to a line."""

    def lines(section):
        options = {"ensure_ascii": False, "separators": (",", ":")}
        return ",\n".join(f"{json.dumps(key)}:{json.dumps(value, **options)}" for key, value in section.items())

    return "{" + ",\n".join(f'"{name}":{{\n{lines(section)}\n}}' for name, section in sections.items()) + "}\n"


def save_sqlite(store):
    file = store.removeprefix("sqlite:///")
    with closing(sqlite3.connect(file)) as connection:
        assert connection.execute("pragma wal_checkpoint(truncate)").fetchone()[0] == 0
    subprocess.run(["cp", file, HERE / "store.sqlite"], check=True)  # Closing it here would drop SQLite's locks.
    (HERE / "store.sqlite").chmod(0o644)


def save_postgres(store):
    """pg_dump's statements, without its comments, its SET commands and the schema."""
    url, _, schema = store.partition("?options=-csearch_path%3D")
    options = ["--no-owner", "--no-privileges", "--inserts", "--encoding=UTF8", f"--schema={schema}"]
    dump = subprocess.run(["pg_dump", *options, url], check=True, capture_output=True, text=True).stdout
    dropped = re.compile(r"--|\\|SET |SELECT pg_catalog.set_config|CREATE SCHEMA|$")
    lines = [line.replace(f"{schema}.", "") for line in dump.splitlines() if not dropped.match(line)]
    (HERE / "store.sql").write_text("\n".join(lines) + "\n")


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, FORK) as pool:
        return pool.submit(write, *arguments).result()


def main():
    checkout = Path(shim.__file__).parent.parent
    commit = subprocess.check_output(["git", "describe", "--always", "--dirty", "--exclude=*"], cwd=checkout, text=True)
    assert re.fullmatch(r"ed3ba29\w*\n", commit), f"{checkout} is not a clean checkout of ed3ba29."
    for name in list(os.environ):
        if name.upper().startswith(("SHIM_", "OPENAI_", "AZURE_", "DASHSCOPE_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    postgres, schema = os.environ["TEST_POSTGRES_URL"], f"write_{uuid.uuid4().hex}"
    with tempfile.TemporaryDirectory() as folder, psycopg.connect(postgres, autocommit=True) as connection:
        with closing(sqlite3.connect(f"{folder}/store.db")) as empty:
            empty.executescript("pragma page_size = 512; vacuum")  # Small pages keep the file small.
        files = in_new_process(f"sqlite:///{folder}/store.db", Path(folder, "sqlite"), save_sqlite)
        connection.execute(f"create schema {schema}")
        try:
            store = f"{postgres}?options=-csearch_path%3D{schema}"
            again = in_new_process(store, Path(folder, "postgres"), save_postgres)
        finally:
            connection.execute(f"drop schema {schema} cascade")
    for name, text in files.items():
        assert sorted(text.splitlines()) == sorted(again[name].splitlines())  # An export's chunks have no order.
        (HERE / name).write_text(text)


if __name__ == "__main__":
    main()
