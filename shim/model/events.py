"""The events of a run, before a dialect renders them in its wire format."""

from dataclasses import dataclass
from typing import Literal

from shim.model.objects import Json, Message, Run, Step, Thread, ToolCall

_PREFIXES = {Thread: "thread", Run: "thread.run", Step: "thread.run.step", Message: "thread.message"}


@dataclass(slots=True)
class Change:
    """A new state of an object. It is saved, and then emitted as the event `verb` unless that is None."""

    subject: Thread | Run | Step | Message
    verb: str | None

    @property
    def name(self) -> str:
        return f"{_PREFIXES[type(self.subject)]}.{self.verb}"


@dataclass(slots=True)
class TextDelta:
    """Text to append to content part `index` of a message."""

    message_id: str
    index: int
    text: str
    opens_part: bool
    is_refusal: bool
    annotation: Json | None = None


@dataclass(slots=True)
class ImageDelta:
    """Generated images, as the content parts of a message starting at `index`."""

    message_id: str
    index: int
    file_ids: list[str]
    opens_text: bool = False
    """Whether an empty text part follows the images."""


@dataclass(slots=True)
class ArgumentsDelta:
    """Text to append to the arguments, or the code, of call `index` of a step."""

    step_id: str
    index: int
    call: ToolCall
    text: str


@dataclass(slots=True)
class CallProgress:
    """An event for call `index` of a step reaching `stage`."""

    step_id: str
    index: int
    call: ToolCall
    stage: Literal["opened", "arguments done", "output"]


@dataclass(slots=True)
class RawEvent:
    """A delta from a legacy service, which is already in the app's dialect."""

    name: str
    data: Json


@dataclass(slots=True)
class StreamError:
    """The last event of a stream whose run could not be saved in a terminal status."""

    message: str


Event = Change | TextDelta | ImageDelta | ArgumentsDelta | CallProgress | RawEvent | StreamError


def build_status_event(subject: Run | Step | Message) -> Change:
    """Returns the event named after `subject.status`."""
    return Change(subject, subject.status)


def build_creation_events(subject: Run | Step | Message) -> list[Event]:
    """Returns the two events for a new `subject`: `created`, and then its status."""
    return [Change(subject, "created"), build_status_event(subject)]
