"""Patching of azure-ai-agents clients, and the use of their network and retry settings in runs."""

import base64
import gc
import json
import ssl
import time

import pytest
import trustme
from azure.ai.agents import AgentsClient
from azure.ai.projects import AIProjectClient
from azure.core.credentials import AccessToken
from azure.core.exceptions import HttpResponseError, ResourceNotFoundError
from azure.core.pipeline import Pipeline
from azure.core.pipeline.policies import RetryPolicy
from azure.core.pipeline.transport import RequestsTransport

import shim
from shim.engine.operations import runs
from shim.model.errors import StoreError
from shim.testing import Backend, HttpError, Pause
from tests.support.foundry import AllowHttpPolicy, FakeCredential, build_agents_client, build_project_url
from tests.support.network import enable_tls, get_backend_address
from tests.support.timeouts import disable_retry_backoff


@pytest.fixture(autouse=True)
def default_network_settings(backend, monkeypatch):
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    disable_retry_backoff(monkeypatch)
    backend.default = lambda body: "Hi."


def create_thread_and_agent(agents):
    return {"thread_id": agents.threads.create().id, "agent_id": agents.create_agent(model="m", instructions="Hi").id}


def stream_final_run(agents):
    with agents, agents.runs.stream(**create_thread_and_agent(agents)) as stream:
        return list(stream)[-2][1]


def test_project_client_is_patched_and_its_other_calls_use_the_network(backend, installed_shim):
    backend.on("GET", "/api/projects/p/connections/c", lambda request: {"name": "c"})
    with AIProjectClient(
        build_project_url(backend), FakeCredential(), per_call_policies=[AllowHttpPolicy()]
    ) as project:
        assert (stream_final_run(project.agents).status, project.connections.get("c").name) == ("completed", "c")


def test_after_uninstall_calls_go_to_the_network(agents, backend):
    backend.on("GET", "/api/projects/p/threads/thread_a", lambda request: {"id": "thread_a"})
    shim.uninstall()
    assert agents.threads.get("thread_a").id == "thread_a"


@pytest.mark.parametrize("is_async", [False, True])
def test_client_created_before_install_is_patched_and_retains_its_settings(backend, installed_shim, loop, is_async):
    shim.uninstall()
    with Backend(lambda request: Pause()) as proxy:
        settings = {"proxies": {"http": f"http://{get_backend_address(proxy)}"}, "read_timeout": 0.05, "retry_total": 0}
        agents = build_agents_client(backend, loop=loop if is_async else None, **settings)
        for _ in range(2):
            shim.uninstall()
            shim.install()
        assert "sent nothing for 0.05 seconds" in stream_final_run(agents).last_error.message
    assert [request.path for request in proxy.requests] == [f"{build_project_url(backend)}/openai/v1/responses"]


def test_existing_subclass_instance_is_patched_and_uninitialized_one_is_unchanged(backend, installed_shim):
    class DerivedClient(AgentsClient):
        pass

    shim.uninstall()
    agents, uninitialized = (
        DerivedClient(build_project_url(backend), FakeCredential(), per_call_policies=[AllowHttpPolicy()]),
        DerivedClient.__new__(DerivedClient),
    )
    shim.install()
    assert (stream_final_run(agents).status, vars(uninitialized)) == ("completed", {})


def test_existing_client_and_detached_operations_are_patched_after_gc_freeze(backend, installed_shim):
    shim.uninstall()
    agents, threads = build_agents_client(backend), build_agents_client(backend).threads
    gc.freeze()
    shim.install()
    assert threads.get(agents.threads.create().id).object == "thread"


@pytest.mark.parametrize("shared", ["retry_policy", "pipeline"])
def test_clients_that_share_a_policy_or_a_pipeline_keep_their_own_projects(backend, installed_shim, shared):
    parts = {"retry_policy": RetryPolicy(), "pipeline": Pipeline(RequestsTransport())}
    first, second = (build_agents_client(backend, name, **{shared: parts[shared]}) for name in ("first", "second"))
    for agents in (first, second):
        ids = create_thread_and_agent(agents)
        with agents.runs.stream(**ids) as stream:
            stream.until_done()
    assert [request.path.split("/")[3] for request in backend.requests] == ["first", "second"]
    with pytest.raises(ResourceNotFoundError, match="No thread found"):
        first.threads.get(ids["thread_id"])


@pytest.mark.parametrize("ending", ["\n", "/\r\n", "?api-version=v1"])
def test_an_endpoint_is_read_as_the_sdk_reads_it(backend, installed_shim, ending):
    url = backend.url.replace("http:", "HTTP:").replace("/v1", "/gateway") + ending
    assert (
        stream_final_run(AgentsClient(url, FakeCredential(), per_call_policies=[AllowHttpPolicy()])).status
        == "completed"
    )
    assert [request.path for request in backend.requests] == ["/gateway/openai/v1/responses"]


def test_a_retry_policy_sets_shims_retries(backend, installed_shim):
    backend.default = lambda body: HttpError(500)
    assert stream_final_run(build_agents_client(backend, retry_policy=RetryPolicy(retry_total=1))).status == "failed"
    assert len(backend.requests) == 2


def test_hub_based_project_is_rejected(backend, installed_shim):
    url = build_project_url(backend).replace("/api/projects/p", "/agents/v1.0/subscriptions/s/workspaces/w")
    with pytest.raises(HttpResponseError, match="hub-based projects"):
        AgentsClient(url, FakeCredential(), per_call_policies=[AllowHttpPolicy()]).threads.create()


def test_write_that_fails_after_commit_is_not_retried(agents, monkeypatch):
    ids = create_thread_and_agent(agents)

    def fail_after_the_commit(*arguments):
        attempts.append(1)
        raise StoreError("The disk is full.")

    attempts = []
    monkeypatch.setattr(runs, "create_thread_and_run", fail_after_the_commit)
    with pytest.raises(HttpResponseError, match="disk is full") as raised:
        agents.create_thread_and_run(agent_id=ids["agent_id"])
    assert (raised.value.status_code, attempts) == (500, [1])


@pytest.mark.slow
def test_ca_bundle_applies_and_client_certificate_is_sent_only_to_the_project(
    create_agents_client, backend, monkeypatch, tmp_path
):
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    authority.issue_cert("app.test").private_key_and_cert_chain_pem.write_to_path("app.pem")
    enable_tls(backend, authority, ssl.CERT_REQUIRED)
    backend.url = backend.url.replace("http:", "https:")
    tls_options = {"connection_verify": str(tmp_path / "ca.pem"), "connection_cert": (str(tmp_path / "app.pem"),)}
    assert "CERTIFICATE_VERIFY_FAILED" in stream_final_run(create_agents_client()).last_error.message
    assert stream_final_run(create_agents_client(**tls_options)).status == "completed"
    with Backend(backend.default) as other:
        enable_tls(other, authority, ssl.CERT_OPTIONAL)
        peer_certificates = []
        other._server.verify_request = lambda connection, address: (
            peer_certificates.append(connection.getpeercert()) or True
        )
        shim.install(backend_url=f"https://{get_backend_address(other)}/v1")
        assert (stream_final_run(create_agents_client(**tls_options)).status, peer_certificates) == (
            "completed",
            [None],
        )
    assert "authorization" not in other.requests[0].headers


def test_the_clients_proxy_timeout_and_retries_apply(create_agents_client, backend):
    with Backend(lambda request: Pause()) as proxy:
        run = stream_final_run(
            create_agents_client(
                proxies={"http": f"http://{get_backend_address(proxy)}"}, read_timeout=0.05, retry_total=0
            )
        )
    assert "sent nothing for 0.05 seconds" in run.last_error.message
    assert [request.path for request in proxy.requests] == [f"{build_project_url(backend)}/openai/v1/responses"]


@pytest.mark.parametrize(("pollers_subject", "is_renewed"), [("ada", True), ("someone else", False)])
def test_polled_run_accepts_a_newer_token_only_from_the_same_user(backend, installed_shim, pollers_subject, is_renewed):
    def build_token(subject, number):
        claims = base64.urlsafe_b64encode(json.dumps({"iss": "i", "sub": subject, "n": number}).encode())
        return f"eyJh.{claims.decode().rstrip('=')}.signature"

    class Credential:
        current = build_token("ada", 1)

        def get_token(self, *scopes, **options):
            return AccessToken(self.current, int(time.time()))

    agents, pause = (
        AgentsClient(build_project_url(backend), Credential(), per_call_policies=[AllowHttpPolicy()]),
        Pause(),
    )
    backend.reply(pause, HttpError(500))
    backend.default = lambda body: HttpError(401, f"Bad {backend.requests[-1].headers['authorization']}")
    run = agents.runs.create(**create_thread_and_agent(agents))
    assert pause.reached.wait(10)
    Credential.current = build_token(pollers_subject, 2)
    while (run := agents.runs.get(run.thread_id, run.id)).status != "failed":
        pause.release()
    assert backend.requests[1].headers["authorization"] == f"Bearer {build_token('ada', 2 if is_renewed else 1)}"
    assert "Bad Bearer [redacted]" in run.last_error.message
