"""Tokenizes text into terms, and scores chunks from 0 to 1 by BM25, optionally fused with embedding similarity.

A score does not depend on the other results, so it can be compared between searches and with a threshold.
Stored indexes contain the terms, so a change to tokenization lowers recall for files that are already indexed.
"""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable

import numpy as np
import regex
import Stemmer
from numpy.typing import NDArray

IntegerArray = NDArray[np.int64]
ScoreArray = NDArray[np.float64]

_K1, _B = 1.2, 0.75


def compute_keyword_scores(
    lengths: IntegerArray, occurrences: Iterable[tuple[IntegerArray, IntegerArray]]
) -> ScoreArray:
    """Returns each chunk's BM25 score, normalized to the range 0 to 1.

    `occurrences` has, for each query term, the indexes of its chunks and its count in each. In `lengths`, 0 means no
    chunk. A chunk of average length scores 0.9 if it has each term once, and 0.5 if it has 30% of them by weight.
    """
    chunk_count = int(np.count_nonzero(lengths))
    length_normalization = _K1 * (1 - _B + _B * lengths * (chunk_count / max(int(lengths.sum()), 1)))
    weighted_sums, total_weight = np.zeros(len(lengths)), 0.0
    for chunk_indexes, counts in occurrences:
        # At least 1, or in a small vector store one absent term would outweigh all the others.
        document_frequency = max(len(chunk_indexes), 1)
        weight = math.log((chunk_count + 1) / (document_frequency + 0.5))
        weighted_sums[chunk_indexes] += weight * counts * (_K1 + 1) / (counts + length_normalization[chunk_indexes])
        total_weight += weight
    return 1 - 0.1 ** (weighted_sums / total_weight) if total_weight else weighted_sums


def fuse_scores(bm25_scores: ScoreArray, cosines: ScoreArray) -> ScoreArray:
    """Raises each of `bm25_scores` towards 1 in proportion to `cosines`. A chunk with no vector is unchanged."""
    return 1 - (1 - bm25_scores) * (1 - 0.9 * np.clip(cosines, 0, 1))


def select_top_indexes(scores: ScoreArray, limit: int) -> list[int]:
    """Returns the indexes of the `limit` highest `scores` above 0. In a tie, the lower index is first."""
    indexes = np.flatnonzero(scores > 0)
    if len(indexes) > limit:
        indexes = indexes[scores[indexes] >= np.partition(scores[indexes], -limit)[-limit]]
    return [int(index) for index in indexes[np.argsort(-scores[indexes], kind="stable")[:limit]]]


MAX_QUERY_TERMS = 256

# Scripts without spaces between words (or, in Korean, before particles) are indexed by character n-grams.
_SYLLABIC = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}ー"
_ALPHABETIC = r"[[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]&&[\p{L}\p{M}]]"
_NGRAM_PATTERNS_AND_SIZES = (
    (regex.compile(f"[{_SYLLABIC}]+"), (1, 2)),
    (regex.compile(f"{_ALPHABETIC}+", regex.V1), (2, 3)),
)
_WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*")
_ASCII_WORD = regex.compile("[a-z0-9]+")
_ACCENTS_AND_SOFT_HYPHENS = regex.compile("[\u0300-\u036f\u00ad]")

_STOP_WORDS = frozenset(
    regex.split(
        " ",
        "a an and are as at be been but by can did do does for from had has have how i if in into is it its me my of "
        "on or s such that the their then there these they this to was we were what when where which who why will with",
    )
)


def count_terms(text: str) -> Counter[str]:
    words, ngrams = _tokenize_text(text)
    return Counter(_stem_words(words) + ngrams)


def extract_query_terms(query: str) -> list[str]:
    """Returns the distinct terms of `query`, without `_STOP_WORDS` unless it has no other terms."""
    words, ngrams = _tokenize_text(query)
    terms = _stem_words([word for word in words if word not in _STOP_WORDS]) + ngrams or _stem_words(words)
    return list(dict.fromkeys(terms))[:MAX_QUERY_TERMS]


def _tokenize_text(text: str) -> tuple[list[str], list[str]]:
    """Returns the normalized words of `text`, and the n-grams of its scripts that have no spaces."""
    if text.isascii():
        return _ASCII_WORD.findall(text.lower()), []
    text = _ACCENTS_AND_SOFT_HYPHENS.sub("", unicodedata.normalize("NFKD", text).casefold())
    text = unicodedata.normalize("NFC", text)
    ngrams: list[str] = []
    for pattern, sizes in _NGRAM_PATTERNS_AND_SIZES:
        for sequence in pattern.findall(text):
            ngrams += (sequence[start : start + size] for size in sizes for start in range(len(sequence) - size + 1))
        text = pattern.sub(" ", text)
    return _WORD.findall(text), ngrams


def _stem_words(words: list[str]) -> list[str]:
    stems: list[str] = Stemmer.Stemmer("english", 0).stemWords(words)  # Threads cannot share a stemmer.
    return stems
