"""Fetching a legacy service's files and vector stores, and saving them under their remote ids."""

import pytest

from shim.legacy import files
from shim.model.content import build_code_resources, build_file_search_resources
from shim.model.errors import BackendError
from shim.model.files import VectorStore
from shim.model.objects import Assistant, File, Message, Step, ToolCall
from shim.store import backups
from tests.support.file_copies import open_copier
from tests.support.legacy_service import LegacyService


@pytest.fixture
def storage(backend):
    return LegacyService(backend, "foundry").storage


@pytest.fixture
def copier(backend, store_url):
    with open_copier(backend, store_url, "owner") as copier:
        yield copier


def test_saving_is_idempotent_and_dry_run_writes_nothing(storage, copier):
    file_id = storage.add_file(b"x" * 2_500_000)
    id = storage.add_vector_store(file_id)

    for copy, object_id in ((copier.copy_file, file_id), (copier.copy_vector_store, id)):
        assert [copy(object_id, write=False), copy(object_id), copy(object_id)] == ["added", "added", "unchanged"]

    assert copier.read_file(file_id) == (False, b"x" * 2_500_000)
    with copier.begin_write() as repository:
        assert repository.get_owner(File, file_id) == repository.get_owner(VectorStore, id) == "owner"


def test_original_bytes_replace_parsed_text_but_not_the_reverse(storage, copier):
    file_id = storage.add_file(b"\xffText")
    id = storage.add_vector_store(file_id)
    results = []

    for storage.allows_upload_download in (False, False, True, False):
        results.append((copier.copy_file(file_id, id), *copier.read_file(file_id)))

    assert results == [
        ("added", True, b"Text"),
        ("unchanged", True, b"Text"),
        ("updated", False, b"\xffText"),
        ("unchanged", False, b"\xffText"),
    ]


def test_only_missing_file_has_status_404(storage, copier):
    file_id = storage.add_file(b"Text")
    storage.allows_upload_download = storage.offers_parsed_text = False

    for id, status in ((file_id, None), ("assistant-unknown", 404)):
        with pytest.raises(BackendError, match=id) as error:
            copier.copy_file(id, storage.add_vector_store(file_id))
        assert error.value.status == status


def test_member_is_failed_until_its_file_is_saved(storage, copier):
    file_id = storage.add_file(b"Text")
    id = storage.add_vector_store(file_id)

    copier.copy_vector_store(id)
    assert copier.get_statuses(id) == {file_id: "failed"}
    copier.copy_file(file_id)
    assert copier.get_statuses(id) == {file_id: "in_progress"}


def test_members_converge_unless_list_is_outdated_or_expired(storage, copier):
    first_id, second_id = storage.add_file(b"1"), storage.add_file(b"2")
    id = storage.add_vector_store(first_id)
    outdated = copier.fetch_vector_store(id)

    for file_ids in ([first_id], [second_id], [first_id, second_id]):
        storage.file_ids_by_vector_store[id] = file_ids
        copier.copy_vector_store(id)
        assert set(copier.get_statuses(id)) == set(file_ids)

    assert copier.copy_vector_store(id, outdated) == "unchanged"
    storage.vector_stores[id]["status"], storage.file_ids_by_vector_store[id] = "expired", []
    assert copier.copy_vector_store(id) == "unchanged"
    assert set(copier.get_statuses(id)) == {first_id, second_id}


def test_deleted_objects_are_not_restored(storage, copier):
    file_id, unsaved_id = storage.add_file(b"1"), storage.add_file(b"2")
    id, other_id = storage.add_vector_store(file_id), storage.add_vector_store(file_id, unsaved_id)
    copier.copy_file(file_id)
    copier.copy_vector_store(id)

    with copier.begin_write() as repository:
        assert files.delete_backup(repository, "files", file_id)
        assert files.delete_backup(repository, "vector_stores", id)
        assert not files.delete_backup(repository, "files", unsaved_id)
        backups.delete_file(repository, unsaved_id)

    assert {copier.copy_file(file_id), copier.copy_file(unsaved_id), copier.copy_vector_store(id)} == {"deleted"}
    copier.copy_vector_store(other_id)
    assert copier.get_statuses(other_id) == {}


def test_references_are_remote_ids_by_kind():
    image = {"type": "image_file", "image_file": {"file_id": "file-image"}}
    annotations = [{"file_citation": {"file_id": "file-cited"}}, {"file_path": {"file_id": "file-path"}}]
    text = {"type": "text", "text": {"value": "", "annotations": annotations}}
    attachments = [{"file_id": id, "tools": []} for id in ("file-attached", "file-shim-local")]
    fields = {"id": "id", "thread_id": "thread", "created_at": 0}
    call = ToolCall(id="call", type="code_interpreter", results=[{"image": {"file_id": "file-chart"}}])
    resources = build_code_resources(["file-code"]) | build_file_search_resources(["vs_remote", "vs_shimlocal"])
    values = [
        Message(**fields, role="user", content=[image], attachments=attachments),
        Message(**fields, role="assistant", content=[image, text]),
        Step(**fields, run_id="run", assistant_id="asst", expires_at=0, calls=[call]),
        Assistant(id="asst", created_at=0, model="m", tool_resources=resources),
    ]

    assert list(map(files.list_references, values)) == [
        ([], ["file-image", "file-attached"], []),
        (["file-image", "file-path"], ["file-cited"], []),
        (["file-chart"], [], []),
        ([], ["file-code"], ["vs_remote"]),
    ]
