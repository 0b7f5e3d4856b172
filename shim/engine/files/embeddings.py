"""Embeddings for the `embedding_model` setting, from the backend that serves runs."""

import math

from shim.backends.client import BackendClient
from shim.engine.context import CallContext
from shim.engine.files.locations import FileLocations
from shim.model.errors import BackendError
from shim.runtime.base import Runtime
from shim.settings.schema import DEFAULT_BACKEND
from shim.store.search_index import Embedding

_MAX_BATCH_SIZE = 10  # Model Studio's limit.


def connect_embedding_backend(context: CallContext, runtime: Runtime | None = None) -> BackendClient:
    rollout = context.settings.rollout
    return FileLocations(context, runtime).connect(rollout.new if rollout else DEFAULT_BACKEND)


async def embed_texts(backend: BackendClient, model: str, texts: list[str]) -> list[Embedding]:
    """Returns one embedding for each of `texts`. Raises BackendError."""
    vectors: list[list[float]] = []
    for start in range(0, len(texts), _MAX_BATCH_SIZE):
        body = {"model": model, "input": texts[start : start + _MAX_BATCH_SIZE], "encoding_format": "float"}
        response = await backend.request_json("POST", "embeddings", body=body)
        try:
            items = sorted(response["data"], key=lambda item: item.get("index", 0))
            vectors += [[float(number) for number in item["embedding"]] for item in items]
        except (LookupError, TypeError, ValueError, AttributeError):
            break
    is_valid = all(vector and math.isfinite(sum(vector)) and len(vector) == len(vectors[0]) for vector in vectors)
    if len(vectors) != len(texts) or not is_valid:
        raise BackendError("The backend did not respond with one vector for each text.", code="bad_embeddings")
    return [Embedding(model, vector) for vector in vectors]
