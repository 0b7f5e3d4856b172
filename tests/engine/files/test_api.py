"""The `/files` and `/vector_stores` endpoints for local objects, called through the SDK."""

import time
import tracemalloc

import openai
import pytest
import time_machine

import shim
from shim.engine.files import uploads
from shim.store.database import open_database
from tests.support.stores import (
    create_indexed_vector_store,
    get_vector_stores_resource,
    search_filenames,
    search_vector_store,
    upload_file,
    wait_for_indexing,
)

pytestmark = pytest.mark.usefixtures("non_hosting_backend")

SECONDS_PER_DAY = 86_400


def count_rows(store_url, table):
    with open_database(store_url).transaction(write=False) as connection:
        return connection.exec_driver_sql(f"select count(*) from {table}").scalar()


def test_a_file_is_uploaded_listed_read_and_deleted(create_entry_point_client, backend, store_url):
    client, content, name = create_entry_point_client(), bytes(range(256)) * 9000, "../菜单; x='1'\\.bin"
    file, image = upload_file(client, content, name), upload_file(client, "", "empty.png", "vision")
    assert (file.filename, file.bytes, file.purpose, file.status) == (name, len(content), "assistants", "processed")
    assert client.files.wait_for_processing(file.id) == file
    assert client.files.content(file.id).content == content
    assert client.files.content(image.id).content == b""
    assert [item.id for item in client.files.list()] == [image.id, file.id]
    assert [item.id for item in client.files.list(purpose="vision")] == [image.id]
    assert client.files.delete(file.id).deleted
    with pytest.raises(openai.NotFoundError):
        client.files.retrieve(file.id)
    assert [item.id for item in client.files.list(extra_query={"after": file.id, "order": "asc"})] == [image.id]
    assert count_rows(store_url, "shim_file_chunks") == 1
    assert backend.requests == []


def test_the_upload_and_poll_helpers(create_entry_point_client):
    client = create_entry_point_client()
    vector_stores = get_vector_stores_resource(client)
    vector_store = vector_stores.create(name="Menus", metadata={"a": "b"})
    files = [("a.txt", b"Tacos are served on Tuesday."), ("b.md", b"Soup is served daily."), ("c.bin", b"\0\1\2" * 99)]
    batch = vector_stores.file_batches.upload_and_poll(vector_store_id=vector_store.id, files=files)
    assert batch.status == "completed"
    assert batch.file_counts.to_dict() == {"in_progress": 0, "completed": 2, "failed": 1, "cancelled": 0, "total": 3}
    (failed_file,) = vector_stores.file_batches.list_files(batch.id, vector_store_id=vector_store.id, filter="failed")
    assert (failed_file.last_error.code, failed_file.last_error.message[:20]) == (
        "unsupported_file",
        "The file is not text",
    )
    single_file = vector_stores.files.upload_and_poll(
        vector_store_id=vector_store.id, file=("d.txt", "星期五供应饺子。".encode())
    )
    assert (single_file.status, single_file.usage_bytes, single_file.vector_store_id) == (
        "completed",
        24,
        vector_store.id,
    )

    vector_store = vector_stores.retrieve(vector_store.id)
    assert (vector_store.name, vector_store.metadata, vector_store.status, vector_store.usage_bytes) == (
        "Menus",
        {"a": "b"},
        "completed",
        73,
    )
    (result,) = search_vector_store(client, vector_store.id, "taco")
    assert (result["filename"], result["content"]) == ("a.txt", [{"type": "text", "text": files[0][1].decode()}])
    assert search_filenames(client, vector_store.id, ["饺子", "lobster"]) == ["d.txt"]


@pytest.mark.skipif(not hasattr(openai.OpenAI(api_key="x"), "vector_stores"), reason="This SDK has no search.")
def test_search_attribute_and_content_methods(sync_client):
    vector_store, file = sync_client.vector_stores.create(), upload_file(sync_client)
    files = [{"file_id": file.id, "attributes": {"year": 2020}}]
    sync_client.vector_stores.file_batches.create(
        vector_store.id, file_ids=openai.NOT_GIVEN, extra_body={"files": files}
    )
    wait_for_indexing(sync_client, vector_store.id)
    assert [item.attributes for item in sync_client.vector_stores.search(vector_store.id, query="tacos")] == [
        {"year": 2020}
    ]
    updated_file = sync_client.vector_stores.files.update(
        file.id, vector_store_id=vector_store.id, attributes={"new": True}
    )
    assert (updated_file.attributes, updated_file.status) == ({"new": True}, "completed")
    content = sync_client.vector_stores.files.content(file.id, vector_store_id=vector_store.id)
    assert [part.text for part in content] == ["Tacos are served on Tuesday."]


def test_filters_and_threshold(sync_client):
    vector_stores = get_vector_stores_resource(sync_client)
    id = vector_stores.create().id
    attributes_by_name = {"a": {"year": 2020, "open": True}, "b": {"year": 2024.5, "open": 1}, "c": {"year": "old"}}
    for name, attributes in attributes_by_name.items():
        file = upload_file(sync_client, "tacos and salsa" if name == "a" else "tacos", name)
        vector_stores.files.create(id, file_id=file.id, extra_body={"attributes": attributes})
    wait_for_indexing(sync_client, id)

    def build_filter(type, key, value):
        return {"type": type, "key": key, "value": value}

    or_filter = {"type": "or", "filters": [build_filter("eq", "year", "old"), build_filter("lte", "year", 2020)]}
    for filter, expected in [
        (build_filter("gt", "year", 2020), "b"),
        (build_filter("eq", "open", True), "a"),
        (build_filter("ne", "open", True), "bc"),
        (build_filter("in", "year", [2020, "old"]), "ac"),
        (build_filter("nin", "year", [2020]), "bc"),
        (build_filter("eq", "none", 1), ""),
        ({"type": "and", "filters": [or_filter, build_filter("ne", "year", "old")]}, "a"),
    ]:
        assert "".join(sorted(search_filenames(sync_client, id, "tacos", filters=filter))) == expected, filter
    best, second, _ = search_vector_store(sync_client, id, "tacos salsa")
    ranking_options = {"score_threshold": (best["score"] + second["score"]) / 2}
    assert search_filenames(sync_client, id, "tacos salsa", ranking_options=ranking_options) == ["a"]
    assert len(search_filenames(sync_client, id, "tacos", max_num_results=2)) == 2
    with pytest.raises(openai.BadRequestError, match="filters"):
        search_vector_store(sync_client, id, "tacos", filters=build_filter("like", "year", 1))


def test_chunking_strategy(sync_client):
    def build_strategy(size, overlap):
        sizes = {"max_chunk_size_tokens": size, "chunk_overlap_tokens": overlap}
        return {"chunking_strategy": {"type": "static", "static": sizes}}

    vector_store = create_indexed_vector_store(sync_client, "word " * 7000, extra_body=build_strategy(100, 0))
    (file,) = get_vector_stores_resource(sync_client).files.list(vector_store.id)
    assert file.to_dict()["chunking_strategy"] == build_strategy(100, 0)["chunking_strategy"]
    content = sync_client.get(f"/vector_stores/{vector_store.id}/files/{file.id}/content", cast_to=object)["data"]
    word_counts = [len(part["text"].split()) for part in content]
    assert (sum(word_counts), max(word_counts)) == (7000, 100)
    with pytest.raises(openai.BadRequestError, match="half"):
        get_vector_stores_resource(sync_client).create(extra_body=build_strategy(100, 51))


def test_deleting_while_paging_and_updating(sync_client):
    vector_stores = get_vector_stores_resource(sync_client)
    vector_store = create_indexed_vector_store(
        sync_client, "tacos", "soup", "rice", expires_after={"anchor": "last_active_at", "days": 2}
    )
    assert vector_store.expires_at == vector_store.last_active_at + 2 * SECONDS_PER_DAY
    updated = vector_stores.update(vector_store.id, name="New", expires_after=None)
    assert (updated.name, updated.expires_at, updated.file_counts.completed) == ("New", None, 3)
    for file in vector_stores.files.list(vector_store.id, limit=1):
        assert vector_stores.files.delete(file.id, vector_store_id=vector_store.id).deleted
    assert (
        vector_stores.retrieve(vector_store.id).file_counts.total,
        search_filenames(sync_client, vector_store.id, "tacos"),
    ) == (0, [])
    assert len(list(sync_client.files.list())) == 3
    vector_stores.create()
    assert [vector_stores.delete(item.id).deleted for item in vector_stores.list(limit=1)] == [True, True]
    assert list(vector_stores.list()) == []


def test_deleted_file_is_removed_from_its_vector_stores(sync_client, store_url):
    first = create_indexed_vector_store(sync_client, "tacos", "more tacos")
    deleted_file = list(sync_client.files.list())[1]
    second = wait_for_indexing(
        sync_client, get_vector_stores_resource(sync_client).create(file_ids=[deleted_file.id]).id
    )
    sync_client.files.delete(deleted_file.id)
    assert (search_filenames(sync_client, first.id, "tacos"), search_filenames(sync_client, second.id, "tacos")) == (
        ["1.txt"],
        [],
    )
    assert get_vector_stores_resource(sync_client).retrieve(second.id).file_counts.total == 0
    get_vector_stores_resource(sync_client).delete(first.id)
    assert count_rows(store_url, "shim_search_chunks") == 0


def test_deleted_vector_store_is_removed_from_assistants_and_threads(sync_client, backend):
    id = get_vector_stores_resource(sync_client).create().id
    resource_arguments = {"tool_resources": {"file_search": {"vector_store_ids": [id]}}}
    declared = {"asst_1": {"model": "m", "tools": [{"type": "file_search"}], **resource_arguments}}
    beta = shim.OpenAI(base_url=backend.url, api_key="sk-first-key", assistants=declared).beta
    assistant, thread = (
        beta.assistants.create(model="m", **resource_arguments),
        beta.threads.create(**resource_arguments),
    )
    get_vector_stores_resource(sync_client).delete(id)
    retrieved_objects = [
        beta.assistants.retrieve(assistant.id),
        beta.threads.retrieve(thread.id),
        *beta.assistants.list(),
    ]
    assert [item.tool_resources.file_search.vector_store_ids for item in retrieved_objects] == [[]] * 4
    backend.reply("Hello.")
    beta.threads.messages.create(thread.id, role="user", content="Hi")
    assert beta.threads.runs.create_and_poll(thread_id=thread.id, assistant_id="asst_1").status == "completed"
    with pytest.raises(openai.NotFoundError, match=f"No vector store found with id '{id}'"):
        beta.assistants.update(assistant.id, **resource_arguments)


def test_files_and_inactive_vector_stores_expire(sync_client):
    vector_store = create_indexed_vector_store(
        sync_client, "tacos", expires_after={"anchor": "last_active_at", "days": 2}
    )
    expiring_file = upload_file(
        sync_client, "soup", extra_body={"expires_after": {"anchor": "created_at", "seconds": 3600}}
    )
    assert expiring_file.expires_at == expiring_file.created_at + 3600
    get_vector_stores_resource(sync_client).files.create_and_poll(expiring_file.id, vector_store_id=vector_store.id)
    now = time.time()
    with time_machine.travel(now + 1.5 * SECONDS_PER_DAY):
        assert search_filenames(sync_client, vector_store.id, "tacos soup") == ["0.txt"]
        assert [file.filename for file in sync_client.files.list()] == ["0.txt"]
    with time_machine.travel(now + 3 * SECONDS_PER_DAY):
        assert get_vector_stores_resource(sync_client).retrieve(vector_store.id).status == "completed"
    with time_machine.travel(now + 4 * SECONDS_PER_DAY):
        assert get_vector_stores_resource(sync_client).retrieve(vector_store.id).status == "expired"
        with pytest.raises(openai.BadRequestError, match="has expired"):
            search_vector_store(sync_client, vector_store.id, "tacos")


def test_oversized_upload_is_rejected_and_its_chunks_are_deleted(create_entry_point_client, monkeypatch, store_url):
    monkeypatch.setattr(uploads, "MAX_BYTES", 2_000_000)
    client = create_entry_point_client()
    with pytest.raises(openai.APIStatusError, match="limit of 2,000,000 bytes") as raised:
        upload_file(client, b"x" * 2_000_001)
    assert (raised.value.status_code, list(client.files.list()), count_rows(store_url, "shim_file_chunks")) == (
        413,
        [],
        0,
    )


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        (b'--b\r\ncontent-disposition: form-data; name="file"; filename="a"\r\n\r\nhalf', "is truncated"),
        (b'--b\r\ncontent-disposition: form-data; name="purpose"\r\n\r\nvision\r\n--b--\r\n', "parameter: 'file'"),
        (b"--b\r\nnot a header\r\n\r\n", "could not parse"),
    ],
)
def test_malformed_multipart_body_is_rejected(start_gateway, body, expected_message):
    client = start_gateway()()
    headers = {"content-type": "multipart/form-data; boundary=b", **client.auth_headers}
    response = openai.DefaultHttpxClient().post(f"{client.base_url}files", content=body, headers=headers)
    assert (response.status_code, expected_message in response.text) == (400, True)


@pytest.mark.slow
def test_upload_is_not_buffered_in_memory(create_entry_point_client, tmp_path):
    client, path = create_entry_point_client(), tmp_path / "large"
    path.write_bytes(b"0123456789" * 6_000_000)
    upload_file(client)
    tracemalloc.start()
    try:
        with path.open("rb") as large_file:
            assert client.files.create(file=large_file, purpose="assistants").bytes == 60_000_000
        assert tracemalloc.get_traced_memory()[1] < 15_000_000
    finally:
        tracemalloc.stop()


def test_error_names_the_missing_extra(sync_client, monkeypatch):
    monkeypatch.setattr("shim.search.EXTRA_MODULES", ("no_such_library",))
    assert upload_file(sync_client).bytes == 28
    with pytest.raises(openai.BadRequestError, match=r"pip install .+assistants-shim\[search\]"):
        get_vector_stores_resource(sync_client).create()


@pytest.mark.parametrize("isolation", ["account", "tenant", "gateway"])
def test_objects_of_another_owner_are_not_found(isolation, backend, start_gateway, monkeypatch):
    if isolation == "gateway":
        monkeypatch.setenv("A_KEY", "key-of-tenant-a")
        monkeypatch.setenv("B_KEY", "key-of-tenant-b")
        create_client = start_gateway(gateway={"tenants": {"a": {"key_envs": "A_KEY"}, "b": {"key_envs": "B_KEY"}}})
        owner, other_client = create_client("key-of-tenant-a"), create_client("key-of-tenant-b")
    elif isolation == "tenant":
        owner, other_client = (shim.OpenAI(base_url=backend.url, api_key="sk-a", tenant=name) for name in "ab")
    else:
        backend.projects = {"sk-a": "proj_a", "sk-b": "proj_b"}
        owner, other_client = (
            shim.OpenAI(base_url=backend.url, api_key=key, profile="vllm") for key in backend.projects
        )
    vector_store, other_vector_store = (
        create_indexed_vector_store(owner, "tacos"),
        get_vector_stores_resource(other_client).create(),
    )
    (file,) = owner.files.list()
    thread, attachment = other_client.beta.threads.create(), {"file_id": file.id, "tools": [{"type": "file_search"}]}
    image = [{"type": "image_file", "image_file": {"file_id": file.id}}]
    for call in [
        lambda: other_client.files.content(file.id),
        lambda: other_client.files.delete(file.id),
        lambda: search_vector_store(other_client, vector_store.id, "tacos"),
        lambda: get_vector_stores_resource(other_client).files.list(vector_store.id),
        lambda: get_vector_stores_resource(other_client).delete(vector_store.id),
        lambda: get_vector_stores_resource(other_client).create(file_ids=[file.id]),
        lambda: get_vector_stores_resource(other_client).file_batches.create(other_vector_store.id, file_ids=[file.id]),
        lambda: other_client.beta.threads.create(
            tool_resources={"file_search": {"vector_store_ids": [vector_store.id]}}
        ),
        lambda: other_client.beta.threads.update(
            thread.id, tool_resources={"code_interpreter": {"file_ids": [file.id]}}
        ),
        lambda: other_client.beta.threads.messages.create(
            thread.id, role="user", content="?", attachments=[attachment]
        ),
        lambda: other_client.beta.threads.create(messages=[{"role": "user", "content": image}]),
    ]:
        with pytest.raises(openai.NotFoundError):
            call()
    assert (list(other_client.files.list()), [item.id for item in get_vector_stores_resource(other_client).list()]) == (
        [],
        [other_vector_store.id],
    )
    owner_thread = owner.beta.threads.create(messages=[{"role": "user", "content": image, "attachments": [attachment]}])
    assert owner.beta.threads.messages.list(owner_thread.id).data[0].attachments[0].file_id == file.id
