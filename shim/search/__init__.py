"""Converts a file to chunks of text with their terms, and term counts to scores. Uses neither SQL nor HTTP.

`extraction`, `encoding` and `limits` can be imported without the `search` extra. The other modules cannot.
"""

from shim.sdk.extras import require_extra

EXTRA_MODULES = (
    "bs4", "chardet", "docx", "lxml", "markdownify", "numpy", "pptx", "psutil", "pypdf", "regex",
    "semantic_text_splitter", "Stemmer",
)  # fmt: skip


def require_search_extra() -> None:
    """Raises ShimError, with the install command, if the `search` extra is not installed."""
    require_extra("search", *EXTRA_MODULES)
