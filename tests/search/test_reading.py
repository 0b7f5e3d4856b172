"""The extraction of chunks from files, and the rejection of unreadable files."""

import json
import multiprocessing
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shim.model.errors import ShimError
from shim.sdk.extras import require_extra
from shim.search import EXTRA_MODULES, extraction, limits
from shim.search.extraction import UnreadableFileError, decode_json_escapes, extract_chunks
from tests.search import samples

CHINESE = "退款将在三十天内原路退回，如有问题请联系我们的客户服务中心。"
RUSSIAN = "Возврат денег производится в течение тридцати дней после покупки."
JAPANESE = "返品は三十日以内に受け付けます。詳しくはお問い合わせください。"
FRENCH = "Le remboursement est effectué dès réception, à condition que l'été soit passé."


def extract_texts(name, data, sizes=(800, 400)):
    Path("upload").write_bytes(data)
    return [chunk.text for chunk in extract_chunks(name, Path("upload"), *sizes)]


def get_rejection_reason(name, data):
    with pytest.raises(UnreadableFileError) as raised:
        extract_texts(name, data)
    return f"{raised.value.code}: {raised.value}"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CHINESE, "utf-8-sig"),
        (CHINESE, "gb18030"),
        (CHINESE, "utf-16"),
        (FRENCH, "utf-16-le"),
        (FRENCH, "cp1252"),
        (RUSSIAN, "cp1251"),
        (JAPANESE, "shift_jis"),
        (JAPANESE, "iso2022_jp"),
    ],
)
def test_text_is_read_in_any_encoding(text, encoding):
    assert extract_texts("notes.md", f"Notes\r\n{text}\r\n".encode(encoding)) == [f"Notes\n{text}"]


def test_non_ascii_text_after_a_long_ascii_prefix_is_decoded():
    assert extract_texts("notes.md", ("plain text\n" * 20_000 + FRENCH).encode())[-1].endswith(FRENCH)


def test_unicode_escapes_are_decoded_only_in_json():
    data = json.dumps({"policy": CHINESE}).encode()
    assert extract_texts("a.json", data) == [f'{{"policy": "{CHINESE}"}}']
    assert extract_texts("a.py", data) == [data.decode()]


@settings(max_examples=100)
@given(st.text('é退😀\\u0"\n', max_size=20), st.integers(1, 15))
def test_an_escape_may_span_blocks(value, size):
    text = json.dumps(value)
    blocks = [text[start : start + size] for start in range(0, len(text), size)]
    assert "".join(decode_json_escapes(blocks)) == json.dumps(value, ensure_ascii=False)


@settings(max_examples=25)
@given(st.lists(st.sampled_from([" ", ". ", "\n", "\n\n", " " * 300, "。"]), min_size=1, max_size=150), st.booleans())
def test_no_word_is_lost_or_split_between_blocks(gaps, overlaps):
    words = [f"w{number}é" for number in range(len(gaps))]
    text = "".join(word + gap for word, gap in zip(words, gaps, strict=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(extraction, "_BLOCK_CHARACTERS", 257)
        chunks = extract_texts("a.txt", b"\xef\xbb\xbf" + text.encode(), (100, 50 if overlaps else 0))
    extracted_words = " ".join(chunks).replace(".", " ").replace("。", " ").split()
    assert (list(dict.fromkeys(extracted_words)) if overlaps else extracted_words) == words


def test_file_without_text_is_rejected():
    assert get_rejection_reason("a.pdf", b"") == "invalid_file: The file is empty."
    assert get_rejection_reason("a.txt", b" \n\n") == "invalid_file: The file has no text."
    assert get_rejection_reason("a.xlsx", samples.build_word_document()).startswith("unsupported_file")
    assert get_rejection_reason("a.txt", bytes(range(256))).startswith("unsupported_file")


@pytest.mark.parametrize(
    ("limit", "reason"),
    [("MAX_FILE_BYTES", "larger than"), ("MAX_TEXT_CHARACTERS", "characters"), ("TIMEOUT_SECONDS", "seconds")],
)
def test_text_file_over_a_limit_is_rejected(monkeypatch, limit, reason):
    monkeypatch.setattr(limits, limit, -1)
    assert reason in get_rejection_reason("a.txt", b"Refunds")


def test_error_names_the_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdf", None)
    require_extra.cache_clear()
    with pytest.raises(ShimError, match=r"pypdf.*pip install 'assistants-shim\[search\]'"):
        extract_texts("a.txt", b"Refunds")


@pytest.mark.slow
def test_importing_shim_imports_none_of_the_extra():
    modules = "shim.engine.files.search, shim.search.extraction, shim.store.search_index, shim.cli.main"
    code = f"import sys, {modules}; print(*set(sys.modules) & {set(EXTRA_MODULES)})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.slow
def test_documents_are_read():
    assert extract_texts("a.PDF", samples.build_pdf("Refunds", "", "Shoes"))[0].split() == ["Refunds", "Shoes"]
    assert extract_texts("a.pdf", samples.build_pdf("Refunds", password="")) == ["Refunds"]
    assert extract_texts("a.docx", samples.build_word_document()) == [
        "Refunds 退款 are quick\n\nShoes | 30 days\n\nStaff only"
    ]
    assert extract_texts("a.pptx", samples.build_presentation()) == ["Refunds\nShoes | 30 days\nGrouped\nSmile"]


@pytest.mark.slow
def test_html_is_read_without_its_markup():
    page = "<meta charset=koi8-r><script>x()</script><h1>Возврат</h1><p>a_b &amp; <a href=/z>c</a>"
    assert extract_texts("a.html", page.encode("koi8-r")) == ["# Возврат\n\na_b & c"]
    assert extract_texts("a.html", f"<p>{CHINESE}".encode("gb18030")) == [CHINESE]
    assert "last" in extract_texts("a.htm", b"<div>line " * 2000 + b"last")[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "build_document", "reason"),
    [
        ("a.pdf", samples.build_scanned_pdf, "OCR"),
        ("a.pdf", lambda: samples.build_pdf("Refunds", password="secret"), "encrypted"),
        ("a.pdf", lambda: samples.build_pdf("Refunds")[:200], "damaged"),
        ("a.docx", lambda: samples.build_word_document()[:2000], "damaged"),
        ("a.docx", samples.build_presentation, "not a Word file"),
        ("a.pptx", lambda: b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(504), "encrypted"),
        ("a.html", lambda: b"<script>x()</script>", "no text"),
    ],
)
def test_invalid_document_is_rejected(name, build_document, reason):
    assert reason in get_rejection_reason(name, build_document())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "value", "reason"),
    [("TIMEOUT_SECONDS", 0.5, "0.5 seconds"), ("MAX_PARSER_MEMORY_BYTES", 80 * limits.MB, "80 MB of memory")],
)
def test_parser_over_its_time_or_memory_limit_is_killed(monkeypatch, limit, value, reason):
    monkeypatch.setattr(limits, limit, value)
    before = psutil.Process().children()
    assert reason in get_rejection_reason("a.pdf", samples.build_pdf("Refunds", repeats=500_000))
    assert psutil.Process().children() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "reason"), [("MAX_UNCOMPRESSED_BYTES", "unpacks"), ("MAX_TEXT_CHARACTERS", "characters")]
)
def test_document_over_a_limit_is_rejected(monkeypatch, limit, reason):
    monkeypatch.setattr(limits, limit, 10)
    assert reason in get_rejection_reason("a.docx", samples.build_word_document())


@pytest.mark.slow
def test_multiprocessing_worker_can_parse_a_document():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(extract_texts, ("a.pdf", samples.build_pdf("Refunds"))) == ["Refunds"]
