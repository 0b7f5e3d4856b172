"""The form that a stored entry takes in a thread on a legacy service, which accepts only messages as input."""

from shim.model.content import build_text_part, get_part_text
from shim.model.objects import Message, Step

SOURCE_ID_KEY = "shim_copy_of"
"""The metadata key of a copy. Its value is the id of the stored message or step."""
QUOTATION_PREFIX = "[Earlier in this conversation, the assistant answered:]\n"
"""The prefix of an assistant message's copy on a legacy service that accepts only the role `user`."""


def get_plain_text(message: Message) -> str:
    """Returns the text that a copy of the message has on the legacy service."""
    return "\n\n".join(filter(None, map(get_part_text, message.content)))


def quote_function_calls(step: Step) -> Message:
    """Returns a message, with the step's id, that quotes its function calls. It is empty if the model must get none.

    The role is `user`, because a model that reads the quotation as its own output may imitate it instead of calling.
    """
    is_quoted = step.status == "completed" and not step.is_excluded_from_history
    quotations = [
        f"[Earlier in this conversation, the assistant called the function {call.name} with the arguments "
        f"{call.arguments or '{}'}. The function returned:]\n{call.output or ''}"
        for call in step.calls
        if is_quoted and call.type == "function"
    ]
    return Message(
        id=step.id,
        thread_id=step.thread_id,
        created_at=step.created_at,
        role="user",
        content=list(map(build_text_part, quotations)),
        run_id=step.run_id,
        remote_ids=step.remote_ids,
    )


def list_copy_texts(message: Message) -> list[tuple[str, str]]:
    """Returns each (role, text) that a whole copy of the message can have."""
    text = get_plain_text(message)
    return [(message.role, text.strip()), ("user", (QUOTATION_PREFIX + text).strip())]
