import gc
import os
import signal
import ssl
import sys
import uuid
from pathlib import Path

import hypothesis
import openai
import pytest
import sqlalchemy

import shim
from shim.store import schema, sqlite
from shim.testing import Backend
from tests.support.app import Chat
from tests.support.blocking import BlockingProxy, LoopThread
from tests.support.foundry import build_agents_client
from tests.support.hosted import HostedTools
from tests.support.process_state import reset_process_state
from tests.support.reference import HAS_REFERENCE, MISSING_REFERENCE_REASON, check_request_schemas
from tests.support.timeouts import set_timeouts

TRANSPORT_TEST_PREFIXES = (
    "tests/clients/",
    "tests/sdk/",
    "tests/engine/runner/test_runs.py",
    "tests/engine/runner/test_tool_rounds.py",
    "tests/engine/runner/test_lost_workers.py",
    "tests/engine/files/test_locations.py",
)
# The fixtures, helpers and modules through which a test starts a server or a subprocess, or opens a socket.
INTEGRATION_NAMES = {
    "backend",
    "Backend",
    "serve_in_thread",
    "run_python",
    "sandbox_setting",
    "GatewayProcess",
    "socket",
    "subprocess",
}

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("quick")

# A shell's background job ignores Ctrl-C, and so would every process that a test starts and interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure():
    if os.environ.get("TEST_REQUIRE_REFERENCE") == "1" and not HAS_REFERENCE:
        raise pytest.UsageError(f"TEST_REQUIRE_REFERENCE is 1, but {MISSING_REFERENCE_REASON}.")
    # With the default threshold, garbage collection takes a tenth of the suite's CPU time.
    gc.set_threshold(100_000)
    # Most tests create a SQLite file. On a disk, creating and deleting those takes longer than many of the tests.
    if is_usable_for_temporary_files("/dev/shm"):
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")


def is_usable_for_temporary_files(directory):
    """Returns whether `directory` is writable, allows executables and has 4 GiB free (Docker's default: 64 MiB)."""
    if sys.platform != "linux" or not os.access(directory, os.W_OK):
        return False
    file_system = os.statvfs(directory)
    return not file_system.f_flag & os.ST_NOEXEC and file_system.f_bavail * file_system.f_frsize >= 4 * 2**30


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Adds the `slow` and `unit` markers.

    An async variant is `slow`, unless the test is about the transport or the lifecycle of a run.
    """
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if parameters.get("create_client") == "async" and not item.nodeid.startswith(TRANSPORT_TEST_PREFIXES):
            item.add_marker("slow")
        if is_unit_test(item):
            item.add_marker("unit")


def is_unit_test(item):
    """Returns False if `item` is slow, is property-based, or has a fixture or an import in `INTEGRATION_NAMES`."""
    if item.get_closest_marker("slow") or hypothesis.is_hypothesis_test(item.function):
        return False
    return INTEGRATION_NAMES.isdisjoint([*item.fixturenames, *vars(item.module)])


def pytest_terminal_summary(terminalreporter):
    if not HAS_REFERENCE:
        message = f"SKIPPED the validation of requests against OpenAI's schema: {MISSING_REFERENCE_REASON}"
        terminalreporter.write_line(message, yellow=True)


def pytest_collection_finish():
    """Freezes the objects that the test modules imported, so that full garbage collections skip them."""
    gc.freeze()


@pytest.fixture
def store_url(request, tmp_path):
    """A new SQLite file or, if TEST_POSTGRES_URL is set, a new schema in that database."""
    postgres_url = os.environ.get("TEST_POSTGRES_URL")
    if not postgres_url or request.node.get_closest_marker("sqlite"):
        yield f"sqlite:///{tmp_path / 'store.db'}"
        return
    import psycopg

    schema_name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute(f"create schema {schema_name}")
    yield f"{postgres_url}?options=-csearch_path%3D{schema_name}"
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute(f"drop schema {schema_name} cascade")


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, store_url, tmp_path):
    """Isolates each test from the developer's settings, keys, proxy and store."""
    for name in list(os.environ):
        if name.upper().startswith(("SHIM_", "OPENAI_", "AZURE_", "DASHSCOPE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("SHIM_STORE", store_url)
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:9/v1")
    monkeypatch.chdir(tmp_path)
    set_timeouts(monkeypatch, heartbeat_tick=0.05)
    monkeypatch.setattr(sqlite, "SYNCHRONOUS", "OFF")  # fsync would take a fifth of the suite's time.
    yield
    reset_process_state()


@pytest.fixture(scope="session", autouse=True)
def unloaded_public_certificates(tmp_path_factory):
    """Skips the bundle of public certificate authorities, which takes each new HTTP client longer than most tests.

    No public authority signs a loopback certificate, so verification has the same result. The certificates that a test
    creates are loaded, and a missing file raises its usual error.
    """
    load_verify_locations = ssl.SSLContext.load_verify_locations
    temporary_directory = tmp_path_factory.getbasetemp()

    def load_unless_public(context, cafile=None, capath=None, cadata=None):
        is_public = cafile and os.path.isfile(cafile) and temporary_directory not in Path(cafile).resolve().parents
        if not is_public or capath or cadata:
            load_verify_locations(context, cafile, capath, cadata)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ssl.SSLContext, "load_verify_locations", load_unless_public)
        yield


@pytest.fixture(scope="session", autouse=True)
def shared_statement_cache():
    """SQLAlchemy caches compiled statements by engine and dialect, so each test's store would compile them again."""
    create_engine = sqlalchemy.create_engine
    first_engine = create_engine("sqlite://", poolclass=sqlalchemy.NullPool)
    first_engine.connect().close()  # The first connection initializes the dialect.
    compiled_cache = {}

    def create_engine_with_shared_cache(url, **options):
        engine = create_engine(url, **options)
        if url == "sqlite://":
            engine.dialect = first_engine.dialect
            engine.update_execution_options(compiled_cache=compiled_cache)
        return engine

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sqlalchemy, "create_engine", create_engine_with_shared_cache)
        yield


@pytest.fixture(scope="session", autouse=True)
def cached_schema_statements():
    """An empty SQLite store gets the DDL that `create_all` generated once. Generating it for each test is slow."""
    create_all = schema.metadata.create_all
    select_statements = "SELECT sql FROM sqlite_master WHERE sql IS NOT NULL AND name NOT LIKE 'sqlite_%'"
    with sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.NullPool).connect() as connection:
        create_all(connection)
        statements = connection.exec_driver_sql(select_statements).scalars().all()

    def create_all_from_cache(connection, **options):
        if options or connection.dialect.name != "sqlite" or connection.exec_driver_sql(select_statements).all():
            create_all(connection, **options)
            return
        for statement in statements:
            connection.exec_driver_sql(statement)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schema.metadata, "create_all", create_all_from_cache)
        yield


@pytest.fixture
def backend():
    """A scripted backend. At teardown, asserts that it rejected no request and that all match OpenAI's schema."""
    with Backend() as backend:
        yield backend
    assert [request.refusal for request in backend.requests if request.refusal] == []
    if HAS_REFERENCE:  # Otherwise the terminal summary reports that the check was skipped.
        check_request_schemas(backend.requests)


@pytest.fixture
def loop():
    loop = LoopThread()
    yield loop
    loop.close()


@pytest.fixture(params=["sync", "async"])
def create_client(request, backend):
    """A factory of sync or async clients. An async client is wrapped so that the test needs no `await`."""
    loop = request.getfixturevalue("loop") if request.param == "async" else None

    def create_client(package=shim, **options):
        options = {"base_url": backend.url, "api_key": "sk-first-key", **options}
        if loop is None:
            return package.OpenAI(**options)
        # With a caller-supplied HTTP client, polled runs are also tasks on the loop.
        return BlockingProxy(package.AsyncOpenAI(**{"http_client": openai.DefaultAsyncHttpxClient(), **options}), loop)

    create_client.is_async = loop is not None
    return create_client


@pytest.fixture
def client(create_client):
    return create_client()


@pytest.fixture
def chat(client):
    return Chat(client)


@pytest.fixture
def sync_client(backend):
    return shim.OpenAI(base_url=backend.url, api_key="sk-first-key")


@pytest.fixture
def sync_chat(sync_client):
    return Chat(sync_client)


@pytest.fixture
def dashscope(backend, monkeypatch):
    """The real DashScope SDK, configured to use the scripted backend as Model Studio."""
    import dashscope

    monkeypatch.setattr(dashscope, "api_key", "sk-dashscope-key")
    monkeypatch.setattr(dashscope, "base_http_api_url", backend.url.replace("/v1", "/api/v1"))
    shim.install()
    yield dashscope
    shim.uninstall()


@pytest.fixture
def hosted_tools(backend):
    return HostedTools(backend)


@pytest.fixture
def installed_shim():
    shim.install()
    yield
    shim.uninstall()


@pytest.fixture(params=["sync", "async"])
def create_agents_client(request, backend, installed_shim):
    """A factory of sync or async azure-ai-agents clients."""
    loop = request.getfixturevalue("loop") if request.param == "async" else None
    return lambda project="p", **keywords: build_agents_client(backend, project, loop, **keywords)


@pytest.fixture
def agents(create_agents_client):
    with create_agents_client() as client:
        yield client


@pytest.fixture
def sync_agents(backend, installed_shim):
    return build_agents_client(backend)
