"""Splits a stream of text into overlapping chunks, which end at a paragraph, sentence or word boundary if possible."""

import time
from collections.abc import Iterable, Iterator
from functools import lru_cache

from semantic_text_splitter import TextSplitter

from shim.search import limits
from shim.search.limits import UnreadableFileError


def split_text(blocks: Iterable[str], max_tokens: int, overlap_tokens: int) -> Iterator[str]:
    splitter = _get_splitter(max_tokens, overlap_tokens)
    remainder, last_chunk, elapsed_seconds = "", "", 0.0
    for block in blocks:
        text, started_at = remainder + block, time.monotonic()
        chunks = splitter.chunk_indices(text)
        if (elapsed_seconds := elapsed_seconds + time.monotonic() - started_at) > limits.TIMEOUT_SECONDS:
            raise UnreadableFileError(f"The file's text took more than {limits.TIMEOUT_SECONDS:g} seconds to split.")
        if chunks:
            # The last chunk may continue in the next block, so it is split again with that block.
            start, last_chunk = chunks.pop()
            remainder = last_chunk + text[start + len(last_chunk) :][:100]  # Only whitespace follows, of any length.
            yield from (chunk for _, chunk in chunks)
    if last_chunk:
        yield last_chunk


@lru_cache(maxsize=2)  # Each splitter contains a tokenizer.
def _get_splitter(max_tokens: int, overlap_tokens: int) -> TextSplitter:
    return TextSplitter.from_tiktoken_model("gpt-4", max_tokens, overlap=overlap_tokens)
