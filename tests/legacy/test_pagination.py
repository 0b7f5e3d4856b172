"""Lists on a legacy service are read to their end."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shim.backends import pagination
from shim.legacy.client import LegacyClient
from shim.model.errors import BackendError
from shim.runtime.base import run_without_loop
from tests.support.rollout import MESSAGES_PATH_PATTERN, create_legacy_chat, set_flag


def list_ids(get_page):
    """Returns the ids that `iterate_messages` yields if `get_page(after)` is the response to each request."""

    async def get(client, *path, after=None, **query):
        return get_page(after)

    async def collect_ids():
        return [message["id"] async for message in LegacyClient(None).iterate_messages("thread_1", "asc")]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LegacyClient, "get", get)
        patch.setattr(pagination, "PAGE_SIZE", 4)
        return run_without_loop(collect_ids())


@given(st.integers(0, 14), st.integers(2, 4), st.sampled_from(["sent", "omitted", "null"]), st.sets(st.integers(0, 13)))
def test_each_object_is_listed_once_although_listed_ones_are_deleted(object_count, page_size, has_more, deleted):
    expected_ids = [str(index) for index in range(object_count)]
    live_ids = list(expected_ids)

    def get_page(after):
        remaining = live_ids if after is None else live_ids[live_ids.index(after) + 1 :] if after in live_ids else []
        page_ids = remaining[:page_size]
        fields = {"sent": {"has_more": len(remaining) > page_size}, "omitted": {}, "null": {"has_more": None}}[has_more]
        live_ids[:] = [id for id in live_ids if id not in page_ids or int(id) not in deleted]
        return {"data": [{"id": id} for id in page_ids], **fields}

    assert list_ids(get_page) == expected_ids


@pytest.mark.timeout(10)
@pytest.mark.parametrize(
    ("page", "expected_error"),
    [
        ({"data": [{"id": "a"}], "has_more": True}, "same page twice"),
        ({"data": [{}]}, "not a list of objects with ids"),
    ],
)
def test_invalid_page_is_an_error(page, expected_error):
    with pytest.raises(BackendError, match=expected_error):
        list_ids(lambda after: page)


def test_long_thread_moves_completely_without_has_more(backend):
    service, chat = create_legacy_chat(backend)
    expected_texts = [str(index) for index in range(150)]
    for text in expected_texts:
        service.append_message(chat.id, "user", text)
    backend.on(
        "GET",
        MESSAGES_PATH_PATTERN,
        lambda request, id: {"data": service.get_page(request, service.messages[id])["data"]},
    )
    set_flag(100)
    chat.stream_run()
    listed = chat.messages.list(chat.id, order="asc", limit=100)
    assert [message.content[0].text.value for message in listed] == [*expected_texts, "new saw 150"]
