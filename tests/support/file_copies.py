"""Copies a fake Foundry project's files and vector stores into the store."""

from contextlib import contextmanager

import openai

from shim.backends.client import BackendClient
from shim.backends.endpoints import Endpoint
from shim.legacy import files
from shim.legacy.client import LegacyClient
from shim.model.objects import File
from shim.runtime.threads import ThreadRuntime
from shim.store import vector_stores
from shim.store.database import open_database
from shim.store.files import read_chunks
from shim.store.repository import open_repository


class Copier:
    """Fetches an object from the project and saves it, as a rescue does."""

    def __init__(self, client, database, owner):
        self.client, self.database, self.owner = client, database, owner
        self.tenant = ""

    def begin_write(self):
        return open_repository(self.database, self.tenant, write=True)

    def copy_file(self, id, *vector_store_ids, **options):
        remote = self.client.wait_for(files.fetch_file(self.client, id, vector_store_ids))
        with self.begin_write() as repository:
            return files.save_file(repository, remote, self.owner, **options)

    def fetch_vector_store(self, id):
        return self.client.wait_for(files.fetch_vector_store(self.client, id))

    def copy_vector_store(self, id, remote=None, **options):
        remote = remote or self.fetch_vector_store(id)
        with self.begin_write() as repository:
            return files.save_vector_store(repository, remote, self.owner, **options)

    def read_file(self, id):
        with self.begin_write() as repository:
            file = repository.get(File, id)
        return file.is_parsed_text, b"".join(read_chunks(self.database, file))

    def get_statuses(self, id):
        with self.begin_write() as repository:
            return {file.id: file.status for file in vector_stores.iterate_files(repository, store_id=id)}


@contextmanager
def open_copier(backend, store_url, owner=None):
    url, headers = backend.url.replace("/v1", "/api/projects/p"), {"authorization": "Bearer token-1"}
    endpoint = Endpoint(url, headers, query=[("api-version", "v1")])
    with openai.DefaultHttpxClient() as http:
        yield Copier(LegacyClient(BackendClient(endpoint, ThreadRuntime(http))), open_database(store_url), owner)
