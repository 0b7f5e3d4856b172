"""Helpers that use the real azure-ai-agents SDK with the scripted backend as its Foundry project."""

import itertools
import time
from pathlib import Path

import trustme
from azure.core.credentials import AccessToken
from azure.core.pipeline.policies import SansIOHTTPPolicy
from azure.core.rest import HttpRequest

from tests.support.app import PENDING_STATUSES, wait_until
from tests.support.blocking import BlockingProxy
from tests.support.network import enable_tls


class FakeCredential:
    """Returns token-1, token-2 and so on. Each is about to expire, so every call requests a new one."""

    def __init__(self):
        self._token_counter = itertools.count(1)

    def get_token(self, *scopes, **options):
        return AccessToken(f"token-{next(self._token_counter)}", int(time.time()) + 60)


class FakeAsyncCredential(FakeCredential):
    async def get_token(self, *scopes, **options):
        return super().get_token()


class AllowHttpPolicy(SansIOHTTPPolicy):
    """Disables the SDK's requirement of TLS for bearer tokens."""

    def on_request(self, request):
        request.context["enforce_https"] = False


def build_project_url(backend, project="p"):
    return backend.url.replace("/v1", f"/api/projects/{project}")


def configure_as_project(backend, directory):
    """Enables TLS on `backend`. Returns the environment variables with which a subprocess uses it as a project."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    enable_tls(backend, authority)
    return {
        "PROJECT_ENDPOINT": build_project_url(backend).replace("http:", "https:"),
        "PYTHONPATH": str(Path(__file__).with_name("fakes")),
        **dict.fromkeys(("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"), str(directory / "ca.pem")),
    }


def build_agents_client(backend, project="p", loop=None, **keywords):
    """Returns a sync client or, if `loop` is given, a `BlockingProxy` of an async client."""
    from azure.ai.agents import AgentsClient, aio

    keywords = {"per_call_policies": [AllowHttpPolicy()], "retry_backoff_factor": 0, **keywords}
    if loop:
        return BlockingProxy(
            aio.AgentsClient(build_project_url(backend, project), FakeAsyncCredential(), **keywords), loop
        )
    return AgentsClient(build_project_url(backend, project), FakeCredential(), **keywords)


def list_first_texts(agents, thread_id):
    return [message.text_messages[0].text.value for message in agents.messages.list(thread_id, order="asc")]


def wait_for_agent_run(agents, thread_id, run_id):
    return wait_until(lambda: (run := agents.runs.get(thread_id, run_id)).status not in PENDING_STATUSES and run)


def delete_message(agents, thread_id, id):
    """Sends the request of `messages.delete`, which azure-ai-agents 1.1.0 lacks."""
    request = HttpRequest("DELETE", f"/threads/{thread_id}/messages/{id}", params={"api-version": "v1"})
    assert agents.send_request(request).status_code == 200


def list_message_texts(agents, thread_id):
    return [
        message.content[0].text.value for message in agents.messages.list(thread_id, order="asc") if message.content
    ]


def run_streamed_turn(agents, thread_id, agent_id, question):
    agents.messages.create(thread_id, role="user", content=question)
    with agents.runs.stream(thread_id, agent_id=agent_id) as stream:
        stream.until_done()
