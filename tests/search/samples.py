"""Builders of sample PDF, Word and PowerPoint documents."""

import io

import docx
import pptx
import pypdf
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from PIL import Image
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject


def save_to_bytes(save, **options):
    save(file := io.BytesIO(), **options)
    return file.getvalue()


def build_pdf_dictionary(**values):
    return DictionaryObject(
        {NameObject(f"/{key}"): NameObject(value) if isinstance(value, str) else value for key, value in values.items()}
    )


def build_pdf(*pages, password=None, repeats=1):
    writer = pypdf.PdfWriter()
    for text in pages:
        page, content = writer.add_blank_page(600, 800), DecodedStreamObject()
        font = build_pdf_dictionary(Type="/Font", Subtype="/Type1", BaseFont="/Helvetica")
        page[NameObject("/Resources")] = build_pdf_dictionary(Font=build_pdf_dictionary(F1=font))
        content.set_data(f"BT /F1 12 Tf 50 700 Td ({text}) Tj ET\n".encode() * repeats)
        page.replace_contents(content.flate_encode())
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    return save_to_bytes(writer.write)


def build_scanned_pdf():
    return save_to_bytes(Image.new("L", (60, 80), "white").save, format="PDF")


def build_word_document():
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Staff only"
    paragraph = document.add_paragraph("Re")
    paragraph.add_run("funds 退款").bold = True
    for change in ("<w:ins {}><w:r><w:t> are quick</w:t></w:r></w:ins>", "<w:del {}><w:r><w:t>no</w:t></w:r></w:del>"):
        paragraph._p.append(parse_xml(change.format(nsdecls("w"))))
    cells = document.add_table(1, 2).rows[0].cells
    cells[0].text, cells[1].text = "Shoes", "30 days"
    return save_to_bytes(document.save)


def build_presentation():
    presentation = pptx.Presentation()
    slide = presentation.slides.add_slide(presentation.slide_layouts[5])
    slide.shapes.title.text = "Refunds"
    table = slide.shapes.add_table(1, 2, 0, 0, 100, 100).table
    table.cell(0, 0).text, table.cell(0, 1).text = "Shoes", "30 days"
    slide.shapes.add_group_shape().shapes.add_textbox(0, 0, 9, 9).text = "Grouped"
    slide.shapes.add_picture(io.BytesIO(save_to_bytes(Image.new("L", (9, 9)).save, format="PNG")), 0, 0)
    slide.notes_slide.notes_text_frame.text = "Smile"
    return save_to_bytes(presentation.save)
