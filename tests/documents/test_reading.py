import io
import sys
from datetime import date, datetime, time, timedelta

import PIL.Image
import pytest
from support.documents import DRAWING, PICTURE, archive, docx, edited, lines, paragraph, pdf, xlsx

import rabbet
from rabbet._documents import excel, office
from rabbet._documents import read as reading

SHEET = "xl/worksheets/sheet1.xml"


@pytest.fixture
def read(tmp_path):
    def read(name, data):
        (tmp_path / name).write_bytes(data)
        return rabbet.read_document(tmp_path / name)

    return read


def test_a_pdf_has_its_pages_whatever_its_name(read):
    document = read("download", pdf(lines("Café Ada\nTotal: 12 €"), "", lines("The end")))
    assert document.text == "Café Ada\nTotal: 12 €\n\n\n\nThe end"
    assert [document.page_at(document.text.index(word)) for word in ("Café", "€", "The")] == [1, 1, 3]
    assert not document.scans


def test_a_page_without_text_is_named_and_can_be_rendered(read):
    document = read("a.pdf", pdf(lines("Text"), PICTURE, DRAWING, f"{PICTURE} {lines('Scanned by phone')}"))
    assert document.scans == (2, 3, 4)
    assert document.text.endswith("[Page 3 is a scan.]\n\n[Page 4 is a scan.]\nScanned by phone")
    pixels = PIL.Image.open(io.BytesIO(document.render(2).data)).convert("L")
    assert pixels.getpixel((10, 10)) < 50 < 200 < pixels.getpixel((pixels.width - 10, 10))


def test_what_was_typed_into_a_form_is_read(read):
    assert read("a.pdf", pdf(lines("Name:"), field="Ada Moreau")).text.split() == ["Name:", "Ada", "Moreau"]


def test_a_hyphen_at_the_end_of_a_line_stays(read):
    assert "AB-" in read("a.pdf", pdf(lines("The order has the code AB-\nCD and no other."))).text


def test_an_unknown_character_does_not_join_its_neighbours(read, monkeypatch):
    monkeypatch.setattr("pypdfium2.PdfTextPage.get_text_range", lambda _: "Total 1\ufffd5")
    assert read("a.pdf", pdf(lines("Total 1.5"))).text == "Total 1\ufffd5"


def test_nothing_of_a_word_document_is_lost_or_doubled(read):
    box = f"<w:txbxContent>{paragraph('In a box')}</w:txbxContent>"
    both = f"<mc:Choice><w:drawing>{box}</w:drawing></mc:Choice><mc:Fallback><w:pict>{box}</w:pict></mc:Fallback>"
    rows = (
        "<w:tr>" + "".join(f"<w:tc>{paragraph(cell)}</w:tc>" for cell in row) + "</w:tr>"
        for row in (["Item", "Count", "Price"], ["Tea", "", "3"])
    )
    body = (
        '<w:p><w:r><w:t>Due soon</w:t></w:r><w:r><w:footnoteReference w:id="2"/></w:r></w:p>'
        f"<w:tbl>{''.join(rows)}</w:tbl><w:p><w:r><mc:AlternateContent>{both}</mc:AlternateContent></w:r></w:p>"
        "<w:p><w:del><w:r><w:delText>Old</w:delText></w:r></w:del><w:ins><w:r><w:t>New</w:t></w:r></w:ins></w:p>"
        f"<w:sdt><w:sdtContent>{paragraph('Filled in')}</w:sdtContent></w:sdt>"
    )
    notes = f'<w:footnote w:id="2">{paragraph("In May")}</w:footnote>'
    document = read("a.docx", docx(body, header=paragraph("Acme"), footer=paragraph("VAT 12"), footnotes=notes))
    assert [line for line in document.text.splitlines() if line] == [
        *("Acme", "Due soon[footnote 2]", "Item | Count | Price", "Tea |  | 3", "In a box", "New", "Filled in"),
        *("[footnote 2] In May", "VAT 12"),
    ]


def test_words_elements_for_a_hyphen_a_break_and_a_tab_are_read(read):
    run = "<w:t>BP</w:t><w:noBreakHyphen/><w:t>10</w:t><w:cr/><w:t>4</w:t><w:ptab/><w:t>2</w:t>"
    assert read("a.docx", docx(f"<w:p><w:r>{run}</w:r></w:p>")).text == "BP-10\n4\t2"


def test_a_workbook_has_every_sheet_with_its_dates_and_formulas(read):
    times = [date(2031, 5, 1), datetime(2031, 5, 1, 14, 30), time(9, 5), timedelta(hours=30)]
    numbers = [0.1 + 0.2, (0.07, "0%"), (501, "00000"), None, True]
    data = xlsx(First=[times, [], numbers], Empty=[], Last=[["=1+1", "=2+2"]])
    data = edited(data, "xl/worksheets/sheet3.xml", lambda xml: xml.replace(b"1+1</f><v></v>", b"1+1</f><v>2</v>"))
    assert read("a.xlsx", data).text == (
        "Sheet: First\n2031-05-01 | 2031-05-01 14:30:00 | 09:05:00 | 30:00:00\n0.3 | 7% | 00501 |  | True\n\n"
        "Sheet: Last\n2 | =2+2"
    )


def test_a_sheet_that_is_declared_too_small_is_read_whole(read):
    data = edited(xlsx(A=[[1, 2], [3, 4]]), SHEET, lambda xml: xml.replace(b'ref="A1:B2"', b'ref="A1"'))
    assert read("a.xlsx", data).text.endswith("1 | 2\n3 | 4")


def test_a_text_file_is_read_as_it_was_saved(read):
    assert read("a.txt", "Zoë\r\nAda\r\n".encode("utf-16")).text == "Zoë\nAda"


ENCRYPTED = f"/ID [<00> <00>] /Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >>"
REFUSED = {
    "locked.pdf": (lambda: pdf(lines("a"), trailer=ENCRYPTED), "it is encrypted"),
    "locked.docx": (lambda: office.OLE + "EncryptedPackage".encode("utf-16-le"), "it is encrypted"),
    "old.doc": (lambda: office.OLE + bytes(600), "old format"),
    "rich.doc": (lambda: b"{\\rtf1 a}", "Rich Text Format"),
    "cut.pdf": (lambda: pdf(lines("a"))[:100], "cut short or damaged"),
    "cut.xlsx": (lambda: xlsx(A=[[1]])[:-200], "cut short or damaged"),
    "broken.docx": (lambda: docx("<w:p>"), "cut short or damaged"),
    "page.pdf": (lambda: b"<html>Please log in</html>", "no PDF, Word or Excel file"),
    "empty.pdf": (lambda: b"", "it is empty"),
    "blank.pdf": (lambda: pdf(""), "it has no text"),
    "slides.pptx": (lambda: archive({"ppt/presentation.xml": ""}), "of another kind"),
    "bomb.docx": (lambda: docx(" " * (8 << 20)), "unpacks to 8 MiB"),
    "entities.docx": (lambda: archive({"word/document.xml": '<!DOCTYPE a [<!ENTITY b "c">]><a/>'}), "DOCTYPE"),
    "wide.docx": (lambda: docx('<w:gridSpan w:val="999999999"/>'), "spans more than"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_read_says_why(read, name):
    make, cause = REFUSED[name]
    with pytest.raises(rabbet.InvalidRequest, match=f"cannot read .*{name}: .*{cause}"):
        read(name, make())


def test_limits_on_size(read, monkeypatch):
    monkeypatch.setattr(excel, "MAX_CELLS", 1000)
    with pytest.raises(rabbet.InvalidRequest, match="more than 1,000 cells"):
        read("a.xlsx", edited(xlsx(A=[[1]]), SHEET, lambda xml: xml.replace(b'row r="1"', b'row r="2000000000"')))
    monkeypatch.setattr(reading, "MAX_FILE", 100)
    with pytest.raises(rabbet.InvalidRequest, match="is larger than"):
        read("a.pdf", pdf(lines("a")))


def test_without_the_extra_the_error_names_the_install_step(read, monkeypatch):
    monkeypatch.delitem(sys.modules, "rabbet._documents.pdf", raising=False)
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(rabbet.Unsupported, match="pip install pypdfium2"):
        read("a.pdf", pdf(lines("a")))


@pytest.mark.parametrize("text", ["Ada lives in Lyon.", "a b" * 1000])
def test_a_text_in_place_of_a_path(text):
    with pytest.raises(rabbet.InvalidRequest, match=r"rabbet.Document\(text\)"):
        rabbet.read_document(text)
