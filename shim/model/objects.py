"""The stored objects: assistants, threads, messages, runs, steps and files.

Objects are immutable, so an event contains a snapshot of its subject. Times are Unix seconds. Tools, content parts and
formats use the Assistants API's JSON shapes.

Each field here is a key of a stored document. Read `store/documents.py` before you add or rename one.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Json = dict[str, Any]
Clock = Callable[[], float]
IdGenerator = Callable[[str], str]
"""A function that generates an id for a kind: assistant, thread, message, run, step or call."""

RunStatus = Literal[
    "queued", "in_progress", "requires_action", "cancelling",
    "cancelled", "failed", "completed", "incomplete", "expired",
]  # fmt: skip


@dataclass(frozen=True)
class Document:
    """The base of every stored object and of every object inside one. Change one with `dataclasses.replace`."""

    unknown_fields: Json = field(default_factory=dict, kw_only=True, repr=False, hash=False)
    """Keys that a later release stored. They are written back unchanged."""


@dataclass(frozen=True)
class Usage(Document):
    """Token counts. `cached` is part of `input`, and `reasoning` is part of `output`."""

    input: int = 0
    output: int = 0
    cached: int = 0
    reasoning: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return replace(
            self,
            input=self.input + other.input,
            output=self.output + other.output,
            cached=self.cached + other.cached,
            reasoning=self.reasoning + other.reasoning,
        )


@dataclass(frozen=True)
class RunError(Document):
    """The cause of a failed run or step, returned to the app as `last_error`."""

    code: Literal["server_error", "rate_limit_exceeded", "invalid_prompt"]
    message: str


@dataclass(frozen=True)
class BackendItem(Document):
    """The parts of a Responses output item that only the backend which produced it accepts as input."""

    backend_model_key: str
    """The backend's URL and the model name."""
    preceding_hidden_items: list[Json]
    """The reasoning and commentary items directly before this one, which the app never receives."""
    fields: Json
    """The item's backend-specific fields, such as `id` and `phase`."""
    token_ratio: float | None = None
    """On a response's last item, the backend's input token count divided by shim's estimate."""


@dataclass(frozen=True, kw_only=True)
class Options(Document):
    """The options that an assistant sets and a run may override. None means unset."""

    model: str
    instructions: str | None = None
    tools: list[Json] = field(default_factory=list)
    tool_resources: Json = field(default_factory=dict)
    temperature: float | None = None
    top_p: float | None = None
    reasoning_effort: str | None = None
    response_format: Json | str | None = None
    top_k: int | None = None
    max_tokens: int | None = None
    """The maximum number of output tokens in each turn."""
    context_tokens: int | None = None


@dataclass(frozen=True, kw_only=True)
class Assistant(Options):
    """A named set of options for runs."""

    id: str
    created_at: float
    name: str | None = None
    description: str | None = None
    metadata: Json = field(default_factory=dict)
    declaration: str | None = None
    """For an assistant that is declared in the settings, a digest of that declaration."""
    changes: dict[str, Json] | None = None
    """For a declared assistant, the fields modified through the API: see `engine/declared.py`."""
    fetched_at: float | None = None
    """For a cached copy of an assistant on a legacy service, the time of the fetch."""
    fetched_digest: str | None = None
    """For an assistant from a legacy service, its digest when fetched, to detect later local changes."""
    backup_of: str | None = None
    """For a rescued assistant, the name of its source backend. It is a backup until modified in the store."""
    source_digest: str | None = None
    """For a backup, as `RemoteThread.source_digest`."""
    checked_at: float = 0
    """For a backup, the time when a rollout last requested the assistant from that backend."""
    remote_assistant_ids: dict[str, str] = field(default_factory=dict)
    """The ids of the proxy assistants that shim created on legacy services for this one, keyed by digest."""
    vector_store_backends: dict[str, str] = field(default_factory=dict)
    """By vector store id, a digest of the backend and key that the app set it with.

    A 404 proves that the vector store was deleted only if it comes from that backend and key.
    """

    @property
    def is_placeholder(self) -> bool:
        """Whether this document only stores a list position and `changes` for processes that declare its id."""
        return self.declaration is not None and self.changes is not None

    def inherit_stored_fields(self, previous: "Assistant | None") -> "Assistant":
        """Returns this assistant with the proxy assistant ids, `changes` and `unknown_fields` of `previous`."""
        if previous is None:
            return self
        return replace(
            self,
            remote_assistant_ids=previous.remote_assistant_ids,
            changes=previous.changes,
            unknown_fields=previous.unknown_fields,
        )


@dataclass(frozen=True)
class Container(Document):
    """A code interpreter container on a backend, and the uploaded files that are in it."""

    backend: str
    id: str
    file_ids: list[str]


@dataclass(frozen=True)
class RemoteThread(Document):
    """A thread's copy on a legacy service, and the changes that are not yet synchronized to it."""

    backend_name: str
    id: str
    last_synced_message_id: str | None = None
    """The id of the newest message copied to the legacy service. All earlier messages are copied too."""
    pending_deletions: list[str] = field(default_factory=list)
    """The remote ids of messages that are deleted only in the store."""
    pending_changes: Json = field(default_factory=dict)
    """The body of a thread update that is not yet sent to the legacy service."""
    last_seen_remote_id: str | None = None
    """The remote id of the newest message at the last complete pull from the legacy service."""
    has_missing_runs: bool = False
    """For a backup, whether its last refresh could not fetch a run because of a transient error."""
    source_digest: str | None = None
    """The service and account that the thread was fetched from. Only their 404 proves that it has been deleted."""


@dataclass(frozen=True)
class TruncationPoint(Document):
    """The start of the history sent for a thread that exceeds its token budget: see `translation/truncation.py`."""

    token_budget: int
    """The token budget for which this point was computed."""
    oldest_id: str | None = None
    """The id of the oldest entry that is sent, apart from the first message."""
    last_shortened_id: str | None = None
    """The id of the newest entry that is sent without its tool outputs and reasoning, as all older ones are."""


@dataclass(frozen=True)
class StoredExclusions(Document):
    """The input of a thread that one model on one backend rejected: the stored form of `ExclusionSet`."""

    backend_model_key: str
    expires_at: float
    """The time after which the whole thread is sent to the backend again."""
    keys: Json
    """The exclusion keys, by kind."""
    token_budget: int | None = None
    is_confirmed: bool = False
    """Whether a probe request confirmed each exclusion. Release 0.1.0 also stored untested ones."""


@dataclass(frozen=True)
class SearchProgress(Document):
    """The exclusions that an unfinished bisection found. The next one resumes from them; no other request uses them."""

    backend_model_key: str
    keys: Json
    """The exclusion keys, by kind."""
    token_budget: int | None = None


@dataclass(frozen=True, kw_only=True)
class Thread(Document):
    """A conversation. Its messages, runs and steps are stored separately."""

    id: str
    created_at: float
    metadata: Json = field(default_factory=dict)
    tool_resources: Json = field(default_factory=dict)
    backend_items_since: float = 0
    """The time before which no `BackendItem` is replayed. Backends reject those of another account."""
    unindexed_file_ids: list[str] = field(default_factory=list)
    """The attached files that the next run with file search must first add to the thread's vector store."""
    managed_vector_stores: dict[str, str] = field(default_factory=dict)
    """The vector stores that shim created for the thread and deletes with it. Each id maps to a backend name."""
    managed_vector_store_files: dict[str, Json] = field(default_factory=dict)
    """By managed vector store id, the options of each file that shim added. Older documents lack this."""
    replacement_vector_stores: dict[str, str] = field(default_factory=dict)
    """By expired managed vector store id, the id of the replacement that is being populated."""
    container: Container | None = None
    attached_file_ids: list[str] = field(default_factory=list)
    """The code interpreter files that came from attachments, not from tool resources."""
    remote: RemoteThread | None = None
    backed_up_at: float | None = None
    """For a rescued thread with no local write, the time when its metadata and tool resources were saved.

    Such a thread is only a backup: during a rollout from its `remote`, the legacy service still serves it.
    """
    exclusions: list[StoredExclusions] = field(default_factory=list)
    search_progress: list[SearchProgress] = field(default_factory=list)
    truncation_points: list[TruncationPoint] = field(default_factory=list)
    root_metadata: Json = field(default_factory=dict)
    """For a connected agent's thread, the metadata of the root thread, so that one filter finds both."""
    child_threads: dict[str, str] = field(default_factory=dict)
    """The threads of connected agents at any depth, oldest first. Each id maps to a run id of this thread."""


@dataclass(frozen=True, kw_only=True)
class Message(Document):
    """A user or assistant message in a thread."""

    id: str
    thread_id: str
    created_at: float
    role: str
    content: list[Json]
    status: Literal["in_progress", "completed", "incomplete"] = "completed"
    ended_at: float | None = None
    incomplete_reason: str | None = None
    assistant_id: str | None = None
    run_id: str | None = None
    attachments: list[Json] = field(default_factory=list)
    asset_attachments: list[Json] = field(default_factory=list)
    """Foundry attachments with a `data_source` and no file. The model is told that they are unavailable."""
    unsupported_parts: list[Json] = field(default_factory=list)
    """A legacy service's content parts of unknown types. The app receives them, and the model does not."""
    metadata: Json = field(default_factory=dict)
    backend_item: BackendItem | None = None
    remote_ids: dict[str, str] = field(default_factory=dict)
    """The ids of the message's copies on legacy services, keyed by `RemoteThread.id`."""


@dataclass(frozen=True, kw_only=True)
class ToolCall(Document):
    """One call of a tool, which the app, shim or the backend runs."""

    id: str
    type: str = "function"
    name: str = ""
    """The name of the function that the model called. A hosted call has none."""
    arguments: str = ""
    output: str | None = None
    results: list[Json] = field(default_factory=list)
    """A hosted call's output: logs and images, search results or web sources."""
    failed: bool = False
    options: Json = field(default_factory=dict)
    """Other fields returned to the app, such as a file search's options or a connected agent's ids."""
    raw: Json | None = None
    """For a hosted call that a legacy service ran, that service's JSON for the call."""
    backend_item: BackendItem | None = None

    @property
    def is_hosted(self) -> bool:
        """Whether the backend ran the call itself, within one response."""
        return not self.name

    @property
    def is_local(self) -> bool:
        """Whether shim runs the call. The model sees such a tool as a function, and the app as a built-in tool."""
        return not self.is_hosted and self.type != "function"


@dataclass(frozen=True, kw_only=True)
class Step(Document):
    """One action of a run: creating the message `message_id` or, if that is None, making tool calls."""

    id: str
    thread_id: str
    run_id: str
    assistant_id: str
    created_at: float
    expires_at: float
    status: Literal["in_progress", "completed", "failed", "cancelled", "expired"] = "in_progress"
    ended_at: float | None = None
    message_id: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    usage: Usage = Usage()
    error: RunError | None = None
    streams_search_text: bool = False
    is_excluded_from_history: bool = False
    """Whether later runs skip the step, because its user or assistant message was deleted."""
    remote_ids: dict[str, str] = field(default_factory=dict)
    """By `RemoteThread.id`, the id of the step on that legacy service, or of the message that quotes its calls."""

    @property
    def type(self) -> Literal["message_creation", "tool_calls"]:
        return "message_creation" if self.message_id else "tool_calls"

    @property
    def ends_turn(self) -> bool:
        """Whether the outputs of the step's calls are sent to the model in a new request."""
        return any(not call.is_hosted for call in self.calls)


@dataclass(frozen=True)
class Ancestor(Document):
    """A run that waits for a connected agent's run, directly or through others."""

    thread_id: str
    run_id: str
    assistant_id: str


@dataclass(frozen=True)
class TraceCheckpoint(Document):
    """A run's position in an OpenTelemetry trace, which any process can resume: see `engine/runner/tracing.py`."""

    parent: str
    """The `traceparent` of the run's latest span or, until a worker has saved that, of its caller's."""
    saved_at: float
    """The time when this checkpoint was saved. At `requires_action`, the start of the wait for tool outputs."""


@dataclass(frozen=True, kw_only=True)
class Run(Options):
    """One execution of an assistant on a thread, in one or more turns. `lifecycle.py` has its status transitions."""

    id: str
    thread_id: str
    assistant_id: str
    created_at: float
    expires_at: float
    dialect: str | None = None
    """The name of the dialect that created the run. Runs from store version 1 have none."""
    status: RunStatus = "queued"
    started_at: float | None = None
    ended_at: float | None = None
    metadata: Json = field(default_factory=dict)
    tool_choice: Json | str = "auto"
    parallel_tool_calls: bool = True
    last_messages: int | None = None
    max_prompt_tokens: int | None = None
    max_completion_tokens: int | None = None
    backend_name: str = "default"
    """The name, in the settings, of the run's backend."""
    backend_url: str | None = None
    """The URL of that backend when the current turn began. A restarted turn uses only this URL."""
    restarts: int = 0
    """The number of times that a turn restarted because its worker died."""
    model_override: Json = field(default_factory=dict)
    """The model and parameters from the settings that override the app's, fixed when the run began."""
    fallback: Json | None = None
    """The backend name (key `side`) and model override (key `target`) to use if the run fails before any output."""
    remote_id: str | None = None
    """For a run on a legacy service, its id on that service."""
    first_output_at: float | None = None
    run_tool_resources: Json = field(default_factory=dict)
    """The part of `tool_resources` that was set on the run, not on its assistant."""
    streams_search_text: bool = False
    """Whether the app requested, with `include[]`, the text of file search results."""
    rounds: int = 0
    """The number of times that tool outputs were sent to the model."""
    local_rounds: int = 0
    """The number of turns that called a local tool."""
    pending_calls: list[ToolCall] = field(default_factory=list)
    """The calls for which the app must submit outputs, while the status is `requires_action`."""
    usage: Usage = Usage()
    error: RunError | None = None
    request_id: str | None = None
    """The backend's id for the request that the run failed on, or else for its latest request to the model."""
    trace: TraceCheckpoint | None = None
    incomplete_reason: str | None = None
    has_partial_message: bool = False
    """Whether a token limit left a partial assistant message, not a partial call or no output."""
    ancestors: list[Ancestor] = field(default_factory=list)
    """For a connected agent's run, its ancestor runs: the root first, and the parent last."""


@dataclass(frozen=True, kw_only=True)
class File(Document):
    """A file that a run generated or the app uploaded. `store/files.py` reads and writes its bytes."""

    id: str
    thread_id: str
    """Empty for an upload."""
    created_at: float
    filename: str
    size: int = 0
    is_linked: bool = False
    """Whether anyone who has the file's URL may fetch it without a key."""
    purpose: str | None = None
    """None for a file that one of shim's runs generated."""
    expires_at: float | None = None
    is_parsed_text: bool = False
    """Whether the stored content is the text that a legacy service extracted, since it withheld the original bytes."""
    original_size: int | None = None
    """For parsed text, the size of the original file."""
    source_digest: str | None = None
    """The legacy service and account on which a rescue found it, as `RemoteThread.source_digest`."""


Entry = Message | Step
"""An element of a thread's history."""


def apply_model_override(run: Run) -> Run:
    """Returns `run` with the model and parameters of `run.model_override`, which are what the backend receives."""
    return replace(run, **run.model_override) if run.model_override else run
