import pytest

from shim.model.exclusions import PROBE_HEADER
from shim.testing import server


@pytest.fixture
def request_ids(monkeypatch):
    """The request ids that the scripted backend assigns to its responses, except to probes: req_1, req_2 and so on."""
    ids, send_head = [], server._Handler._send_head

    def send_head_with_request_id(handler, status, headers):
        if PROBE_HEADER not in handler.headers:
            ids.append(f"req_{len(ids) + 1}")
            headers = {"x-request-id": ids[-1], **headers}
        send_head(handler, status, headers)

    monkeypatch.setattr(server._Handler, "_send_head", send_head_with_request_id)
    return ids
