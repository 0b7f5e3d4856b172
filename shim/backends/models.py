"""Each provider's older models, with their retirement dates and successors.

A successor has the same tier and kind. Current models reason by default, so the successor of a non-reasoning model has
the reasoning effort "none". A model whose retirement date is unknown has only a successor.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from typing import TypeVar

T = TypeVar("T")

_SNAPSHOT_SUFFIX_PATTERN = re.compile(r"-(\d{4}(-\d\d-\d\d)?|latest)$")


@dataclass(frozen=True)
class ModelTable:
    """One provider's retirement dates and successors. An unlisted snapshot uses the entry of its base model."""

    provider: str
    retirements: Mapping[str, date] = field(hash=False, repr=False)
    successors: Mapping[str, str] = field(hash=False, repr=False)

    def find_retirement_date(self, model: str) -> date | None:
        return _look_up_model(self.retirements, model)

    def find_successor(self, model: str) -> str | None:
        """Returns the TOML value for `model` under `[models]` in shim.toml, or None for an unknown model."""
        return _look_up_model(self.successors, model)


def _look_up_model(values: Mapping[str, T], model: str) -> T | None:
    return values.get(model) or values.get(_SNAPSHOT_SUFFIX_PATTERN.sub("", model))


def _build_model_table(
    provider: str, retirements: Mapping[str, str], successors: Mapping[tuple[str, str | None], str]
) -> ModelTable:
    """Builds a table from space-separated model names by date, and by successor and effort (None retains the app's)."""
    dates = {name: date.fromisoformat(day) for day, names in retirements.items() for name in names.split()}
    lines = {
        name: f'{{ model = "{model}", reasoning_effort = "{effort}" }}' if effort else f'"{model}"'
        for (model, effort), names in successors.items()
        for name in names.split()
    }
    return ModelTable(provider, dates, lines)


# The model groups that both OpenAI and Azure serve. gpt-5.1 and gpt-5.4-nano reason only on request.
_LARGE = "gpt-4 gpt-4-32k gpt-4-turbo gpt-4.1 gpt-4.5-preview gpt-4o gpt-5.1"
_SMALL = "gpt-4.1-mini gpt-4.1-nano gpt-4o-mini gpt-5.4-nano"
_LARGE_REASONING = "gpt-5 o1 o1-preview o3"
_MINI_REASONING = "gpt-5-mini o1-mini o3-mini o4-mini"
_PRO = "gpt-5-pro o1-pro o3-pro"  # Their providers advise a "pro" mode, for which the settings have no key.

_GPT_4_PREVIEWS = "gpt-4-0125-preview gpt-4-1106-preview gpt-4-turbo-preview gpt-4-vision-preview"
_CHATGPT = "chatgpt-4o-latest gpt-5-chat-latest gpt-5.1-chat-latest gpt-5.2-chat-latest gpt-5.3-chat-latest"

# The dates are from the docstrings of openai 3.77, and the successors from OpenAI's deprecations page. That page maps
# gpt-4o and gpt-4.1 to the smallest tier; here they retain their tier, on gpt-6-sol because gpt-6.1-sol always reasons.
OPENAI_MODELS = _build_model_table(
    "OpenAI",
    {
        "2024-09-13": "gpt-3.5-turbo-0301 gpt-3.5-turbo-0613 gpt-3.5-turbo-16k",
        "2024-12-06": "gpt-4-vision-preview",
        "2025-06-06": "gpt-4-32k",
        "2025-07-14": "gpt-4.5-preview",
        "2025-07-28": "o1-preview",
        "2025-10-27": "o1-mini",
        "2026-02-17": "chatgpt-4o-latest",
        "2026-03-26": "gpt-4-0125-preview gpt-4-0314 gpt-4-turbo-preview",
        "2026-07-23": "gpt-5-chat-latest gpt-5.1-chat-latest",
        "2026-08-10": "gpt-5.2-chat-latest gpt-5.3-chat-latest",
        "2026-09-28": "gpt-3.5-turbo-1106",
        "2026-10-23": "gpt-3.5-turbo gpt-4 gpt-4-1106-preview gpt-4-turbo gpt-4.1-nano gpt-4o-2024-05-13 "
        "o1 o1-pro o3-mini o4-mini",
        "2026-12-11": "gpt-5 gpt-5-mini gpt-5-nano gpt-5-pro o3 o3-pro",
        "2027-01-14": "gpt-4.1 gpt-4.1-mini gpt-4o gpt-4o-mini",
        "2027-04-01": "gpt-5.1 gpt-5.4-nano",
    },
    {
        ("gpt-6-sol", "none"): f"{_LARGE} {_GPT_4_PREVIEWS} {_CHATGPT}",
        ("gpt-6-luna", "none"): f"{_SMALL} gpt-3.5-turbo gpt-3.5-turbo-16k",
        ("gpt-6.1-sol", "high"): _PRO,
        ("gpt-6.1-sol", None): _LARGE_REASONING,
        ("gpt-6.1-terra", None): _MINI_REASONING,
        ("gpt-6-luna", None): "gpt-5-nano",
    },
)

# From Microsoft Foundry's retirement schedule of autumn 2026, and its page of retired models. Azure often postpones a
# date, so dates from earlier schedules are excluded. A request names a deployment, so these entries apply only if the
# deployment is named after its model, and a successor must be deployed first.
AZURE_MODELS = _build_model_table(
    "Azure",
    {
        "2025-04-30": "gpt-35-turbo-16k",
        "2025-06-06": "gpt-4-0314 gpt-4-0613 gpt-4-32k",
        "2025-07-14": "gpt-4.5-preview",
        "2025-07-28": "o1-preview",
        "2026-10-14": "gpt-4.1-nano",
        "2026-11-19": "o3 o3-mini o4-mini",
        "2026-12-09": "gpt-4o-2024-05-13",
        "2027-02-09": "gpt-5 gpt-5-mini gpt-5-nano",
        "2027-04-14": "gpt-4.1 gpt-4.1-mini gpt-4o gpt-4o-mini",
        "2027-05-15": "gpt-5.1",
        "2027-09-21": "gpt-5.4-nano",
    },
    {
        ("gpt-5.6-sol", "none"): _LARGE,
        ("gpt-5.6-luna", "none"): f"{_SMALL} gpt-35-turbo gpt-35-turbo-16k",
        ("gpt-5.6-sol", "high"): _PRO,
        ("gpt-5.6-sol", None): _LARGE_REASONING,
        ("gpt-5.6-terra", None): _MINI_REASONING,
        ("gpt-5.6-luna", None): "gpt-5-nano",
    },
)

# From Alibaba's notices, which advise Qwen 3.6 or 3.7. qwen-max and qwen-plus have no date, but its
# Responses API does not list them. qwen3.7-max reads no images, so the vision models go to qwen3.7-plus.
MODEL_STUDIO_MODELS = _build_model_table(
    "Alibaba",
    {"2026-10-10": "qvq-max qwen-turbo qwen-vl-max qwen-vl-plus qwen3-max qwq-plus"},
    {
        ("qwen3.7-max", "none"): "qwen-max qwen3-max",
        ("qwen3.7-plus", "none"): "qwen-plus qwen-vl-max qwen-vl-plus",
        ("qwen3.7-flash", "none"): "qwen-turbo",
        ("qwen3.7-plus", "medium"): "qvq-max qwq-plus",
    },
)
