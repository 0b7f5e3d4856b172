"""The program that writes a PDF, Word, PowerPoint or HTML file's text to standard output.

`parser_process` runs it by its path. It imports nothing of shim and only one format's library, and so starts quickly.
"""

import faulthandler
import sys
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

_REJECTED_EXIT_CODE = 3
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"


class RejectedFileError(Exception):
    """Raised if the file cannot be read. The message is shown to the user."""


def main(
    format: str,
    path: str,
    max_uncompressed_bytes: int,
    max_characters: int,
    timeout_seconds: float,
    max_address_space_bytes: int,
) -> None:
    _set_process_limits(timeout_seconds, max_address_space_bytes)
    output, sys.stdout = sys.stdout.buffer, sys.stderr  # A library may print.
    try:
        with open(path, "rb") as file:
            if format in ("Word", "PowerPoint"):
                _validate_archive(file, max_uncompressed_bytes)
            for text in _PARSERS[format](file):
                output.write(text.encode(errors="replace") + b"\n\n")
                if (max_characters := max_characters - len(text) - 2) < 0:
                    break  # The parent process reports that the text exceeds the limit.
    except ImportError:
        raise
    except Exception as error:
        # A library's message can quote the file, and the reason may be logged.
        default_reason = f"The file is damaged, or is not a {format} file ({type(error).__name__})."
        output.seek(0)
        output.truncate()
        output.write((str(error) if isinstance(error, RejectedFileError) else default_reason).encode())
        sys.exit(_REJECTED_EXIT_CODE)
    finally:
        output.flush()


def _set_process_limits(timeout_seconds: float, max_address_space_bytes: int) -> None:
    """Sets limits above the parent's, which apply if the parent is killed and cannot stop this process."""
    faulthandler.dump_traceback_later(timeout_seconds, exit=True)
    if sys.platform == "linux":
        import resource

        with suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(resource.RLIMIT_AS, (max_address_space_bytes, max_address_space_bytes))


def _validate_archive(file: BinaryIO, max_uncompressed_bytes: int) -> None:
    if file.read(4) == _OLE_SIGNATURE:
        raise RejectedFileError(
            "The file is encrypted, or in the format of Office 2003. Save it again, without a password."
        )
    with zipfile.ZipFile(file) as archive:  # `zipfile` never decompresses more than a member's `file_size`.
        if sum(part.file_size for part in archive.infolist()) > max_uncompressed_bytes:
            raise RejectedFileError(f"The file unpacks to more than {max_uncompressed_bytes // 2**20} MB.")


def _parse_pdf(file: BinaryIO) -> Iterator[str]:
    import pypdf

    reader = pypdf.PdfReader(file)
    if reader.is_encrypted and not reader.decrypt(""):  # A PDF that only restricts printing has an empty password.
        raise RejectedFileError("The PDF is encrypted. Save it without a password.")
    has_text = False
    for page in reader.pages:
        text = page.extract_text()
        has_text = has_text or bool(text.strip())
        yield text
    if not has_text:
        raise RejectedFileError("The PDF has no text. If it is a scan, run OCR on it first.")


def _parse_word(file: BinaryIO) -> Iterator[str]:
    import docx
    from docx.oxml import parse_xml

    document = docx.Document(file)
    yield from _extract_word_blocks(document.element.body)
    for relationship in document.part.rels.values():
        if relationship.reltype.endswith(("/footnotes", "/endnotes", "/header", "/footer")):
            yield from _extract_word_blocks(parse_xml(relationship.target_part.blob))


def _extract_word_blocks(parent: Any) -> Iterator[str]:
    """Yields the text of each paragraph and table row under `parent`.

    python-docx's accessors skip content controls, text boxes and tracked insertions.
    """
    for element in parent.iterchildren("{*}*"):
        name = element.tag.rpartition("}")[2]
        if name == "r":
            yield element.text  # Its children are read too, for their text boxes.
        if name == "tr":
            yield " | ".join(" ".join(_extract_word_blocks(cell)) for cell in element.iterchildren("{*}*") if len(cell))
        elif name == "p":
            yield "".join(_extract_word_blocks(element))
        elif name == "txbxContent":
            yield "\n" + "\n".join(_extract_word_blocks(element)) + "\n"
        elif name not in ("Fallback", "del", "moveFrom"):  # A second copy of a text box, and deleted text.
            yield from _extract_word_blocks(element)


def _parse_powerpoint(file: BinaryIO) -> Iterator[str]:
    import pptx

    for slide in pptx.Presentation(file).slides:
        notes = slide.notes_slide.notes_text_frame if slide.has_notes_slide else None
        yield "\n".join([*_extract_shape_texts(slide.shapes), notes.text if notes else ""]).replace("\v", "\n")


def _extract_shape_texts(shapes: Iterable[Any]) -> Iterator[str]:
    for shape in shapes:
        if shape.has_text_frame:
            yield shape.text_frame.text
        elif getattr(shape, "has_table", False):
            yield from (" | ".join(cell.text for cell in row.cells) for row in shape.table.rows)
        else:
            yield from _extract_shape_texts(getattr(shape, "shapes", ()))


def _parse_html(file: BinaryIO) -> Iterator[str]:
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    page = BeautifulSoup(file, "lxml")
    for element in page(["script", "style", "template"]):
        element.extract()
    converter = MarkdownConverter(
        strip=["a", "img"], heading_style="atx", escape_underscores=False, escape_asterisks=False
    )
    try:
        yield converter.convert_soup(page)
    except RecursionError:  # Tags that are never closed nest deeply.
        yield page.get_text(" ")


_PARSERS = {"PDF": _parse_pdf, "Word": _parse_word, "PowerPoint": _parse_powerpoint, "HTML": _parse_html}
