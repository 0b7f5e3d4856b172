"""The keys of stored documents never change, whatever the fields are called.

A renamed field without an entry in `STORED_KEYS` would still load, with its default in place of the stored value.
"""

import importlib
import pkgutil

import shim.admin
import shim.model
import shim.store
from shim.model.objects import Document
from shim.store.documents import get_stored_fields

# For each class, the keys that have been released. A new key is added here; none is ever removed.
RELEASED_KEYS = {
    "Ancestor": "thread_id run_id assistant_id",
    "ModelResponse": "side model text calls error first_token_seconds seconds usage",
    "Assistant": (
        "model instructions tools tool_resources temperature top_p reasoning_effort response_format "
        "top_k max_tokens context_tokens id created_at name description metadata declaration "
        "changes fetched_at fetched_digest backup_of checked_at twins store_places source_digest"
    ),
    "BackendItem": "origin lead item token_ratio",
    "Chunking": "max_tokens overlap_tokens",
    "ComparedTurn": "comparison_id created_at thread_id run_id question stored replayed difference notes",
    "Container": "backend id file_ids",
    "TruncationPoint": "room oldest_id shortened_through",
    "File": "id thread_id created_at filename size is_linked purpose expires_at is_parsed_text original_size source_digest",
    "FileBatch": "id store_id created_at is_cancelled",
    "Message": (
        "id thread_id created_at role content status ended_at incomplete_reason assistant_id run_id "
        "attachments asset_attachments metadata native twins unsupported_parts"
    ),
    "StoredExclusions": "origin until keys room is_confirmed",
    "Options": (
        "model instructions tools tool_resources temperature top_p reasoning_effort response_format "
        "top_k max_tokens context_tokens"
    ),
    "RemoteThread": "side id through deleted changes read_through source_digest has_missing_runs",
    "Run": (
        "model instructions tools tool_resources temperature top_p reasoning_effort response_format "
        "top_k max_tokens context_tokens id thread_id assistant_id created_at expires_at dialect "
        "status started_at ended_at metadata tool_choice parallel_tool_calls last_messages "
        "max_prompt_tokens max_completion_tokens side backend_url restarts target fallback twin "
        "first_output_at given_resources streams_search_text rounds plugin_rounds pending_calls "
        "usage error request_id trace incomplete_reason has_partial_answer ancestors"
    ),
    "RunError": "code message",
    "SearchProgress": "origin keys room",
    "Step": (
        "id thread_id run_id assistant_id created_at expires_at status ended_at message_id calls "
        "usage error streams_search_text is_forgotten remote_ids"
    ),
    "VectorStoreFile": (
        "id store_id created_at filename attributes chunking batch_id status error usage_bytes embedding_model "
        "backed_up_at"
    ),
    "Thread": (
        "id created_at metadata tool_resources native_since unindexed own_stores store_files "
        "next_stores container attached twin backed_up_at omitted search_progress cuts "
        "root_metadata child_threads"
    ),
    "ToolCall": "id type name arguments output results failed options verbatim native",
    "TraceCheckpoint": "parent at",
    "Usage": "input output cached reasoning",
    "VectorStore": "id created_at last_active_at name description metadata idle_days backed_up_at source_digest",
    "_PartialOutput": "messages",
}


def list_subclasses(cls):
    return [descendant for child in cls.__subclasses__() for descendant in (child, *list_subclasses(child))]


def test_every_document_class_has_exactly_its_released_keys():
    for package in (shim.admin, shim.model, shim.store):
        for module in pkgutil.iter_modules(package.__path__):
            importlib.import_module(f"{package.__name__}.{module.name}")
    classes = [cls for cls in list_subclasses(Document) if cls.__module__.startswith("shim.")]
    actual_keys = {cls.__name__: {field.key for field in get_stored_fields(cls)} for cls in classes}
    assert actual_keys == {name: set(keys.split()) for name, keys in RELEASED_KEYS.items()}
