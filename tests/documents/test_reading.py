import io
import sys
import zipfile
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
    notes = '<w:footnote w:type="separator" w:id="0"><w:p/></w:footnote>' + "".join(
        f'<w:footnote w:id="{at}">{paragraph(text)}</w:footnote>' for at, text in enumerate(["In May", "Or June"], 2)
    )
    document = read("a.docx", docx(body, header=paragraph("Acme"), footer=paragraph("VAT 12"), footnotes=notes))
    assert [line for line in document.text.splitlines() if line] == [
        *("Acme", "Due soon[footnote 2]", "Item | Count | Price", "Tea |  | 3", "In a box", "New", "Filled in"),
        *("[footnote 2] In May", "[footnote 3] Or June", "VAT 12"),
    ]


def test_words_elements_for_a_hyphen_a_break_and_a_tab_are_read(read):
    run = "<w:t>BP</w:t><w:noBreakHyphen/><w:t>10</w:t><w:cr/><w:t>4</w:t><w:ptab/><w:t>2</w:t>"
    assert read("a.docx", docx(f"<w:p><w:r>{run}</w:r></w:p>")).text == "BP-10\n4\t2"


def test_an_emoji_is_read_from_what_word_stores_for_old_programs(read):
    both = '<mc:Choice><symEx xmlns="new" char="1F44D"/></mc:Choice><mc:Fallback><w:t>👍</w:t></mc:Fallback>'
    run = f"<w:r><w:t>Paid </w:t><mc:AlternateContent>{both}</mc:AlternateContent></w:r>"
    assert read("a.docx", docx(f"<w:p>{run}</w:p>")).text == "Paid 👍"


def setting(**values):
    return "".join(f'<w:{name} w:val="{value}"/>' for name, value in values.items())


def test_clauses_have_the_numbers_that_word_shows(read):
    def item(text, more="", **place):
        return paragraph(text).replace("<w:r>", f"<w:pPr>{more}<w:numPr>{setting(**place)}</w:numPr></w:pPr><w:r>")

    levels = [("upperRoman", "Part %1", ""), ("decimal", "%1.%2", "<w:isLgl/>"), ("lowerLetter", "(%3)", "")]
    rules = "".join(
        f'<w:lvl w:ilvl="{at}">{setting(start=1, numFmt=form, lvlText=text)}{more}</w:lvl>'
        for at, (form, text, more) in enumerate([*levels, ("bullet", "o", "")])
    )
    restart = f'<w:lvlOverride w:ilvl="0">{setting(startOverride=14)}</w:lvlOverride>'
    numbering = f'<w:abstractNum w:abstractNumId="7">{rules}</w:abstractNum>' + "".join(
        f'<w:num w:numId="{at}">{setting(abstractNumId=7)}{own}</w:num>' for at, own in enumerate(["", "", restart], 1)
    )
    styles = (
        f'<w:style w:styleId="Head"><w:pPr><w:numPr>{setting(numId=1)}</w:numPr></w:pPr></w:style>'
        f'<w:style w:styleId="Mine">{setting(basedOn="Head")}</w:style>'
        f'<w:style w:styleId="Loop">{setting(basedOn="Loop")}</w:style>'
    )
    body = [item("Scope", setting(pStyle="Mine")), *(item("a", numId=1, ilvl=depth) for depth in (1, 2, 2, 3, 1, 2))]
    body += [item("", "<w:rPr><w:del/></w:rPr>", numId=1), "<w:bookmarkEnd/>"]
    body += [item("Fees", numId=2), item("b", numId=2, ilvl=1)]
    body += [item("Plain", setting(pStyle="Head"), numId=0), item("Too", setting(pStyle="Loop"))]
    gone = item("Gone", "<w:rPr><w:del/></w:rPr>", numId=3).replace("<w:r>", "<w:del><w:r>")
    gone = gone.replace("</w:r>", "</w:r></w:del>")
    body += [item("Annex", numId=3), gone, gone, f"<w:tbl><w:tr><w:tc>{gone}</w:tc></w:tr></w:tbl>"]
    body += [item("End", numId=3)]
    text = read("a.docx", docx("".join(body), numbering=numbering, styles=styles)).text
    assert [line.strip() for line in text.splitlines()] == [
        *("Part I Scope", "1.1 a", "(a) a", "(b) a", "- a", "1.2 a", "(a) a", "Part II Fees", "2.1 b"),
        *("Plain", "Too", "Part XIV Annex", "", "Part XV End"),
    ]


def test_a_row_stays_one_line_whatever_its_cells_hold(read):
    def control(content):
        return f"<w:sdt><w:sdtPr/><w:sdtContent>{content}</w:sdtContent></w:sdt>"

    box = f"<w:p><w:r><w:t>Tea</w:t><w:pict><w:txbxContent>{paragraph('New')}</w:txbxContent></w:pict></w:r></w:p>"
    cells = f"<w:tc>{box}</w:tc>{control('<w:tc>' + paragraph(2) + '</w:tc>')}<w:tc>{control(paragraph(3))}</w:tc>"
    deleted = f"<w:tr><w:trPr><w:del/></w:trPr><w:tc>{paragraph('Gone')}</w:tc></w:tr>"
    assert read("a.docx", docx(f"<w:tbl><w:tr>{cells}</w:tr>{deleted}</w:tbl>")).text == "Tea New | 2 | 3"


def test_symbols_powers_and_formulas_keep_their_meaning(read):
    signs = [("Symbol", "F0A3"), ("Symbol", "F06D"), ("Wingdings", "F0FE"), ("Webdings", "F021"), ("Arial", "00E9")]
    symbols = "".join(f'<w:sym w:font="{font}" w:char="{code}"/>' for font, code in signs)
    power = f"<w:r><w:t> 10</w:t></w:r><w:r><w:rPr>{setting(vertAlign='superscript')}</w:rPr><w:t>-3 </w:t></w:r>"
    half = "<f><num><r><t>1</t></r></num><den><d><e><r><t>a</t></r></e><e><r><t>b</t></r></e></d></den></f>"
    body = f'<w:pPr><w:tabs><w:tab/></w:tabs></w:pPr><w:r>{symbols}</w:r>{power}<oMath xmlns="math">{half}</oMath>'
    assert read("a.docx", docx(f"<w:p>{body}</w:p>")).text == "≤μ☑\ufffdé 10⁻³ (1)/((a, b))"


def test_text_that_is_typed_in_a_symbol_font_reads_as_it_is_shown(read):
    font = '<w:rPr><w:rFonts w:ascii="Symbol"/></w:rPr>'
    body = f"<w:p><w:r>{font}<w:t>\uf0a3\uf0205 m</w:t></w:r><w:r><w:t>g, 5 mg</w:t></w:r></w:p>"
    assert read("a.docx", docx(body)).text == "≤ 5 μg, 5 mg"


@pytest.mark.parametrize(("before", "encoding"), [("", "utf-16"), (" " * 50_000, "utf-8")], ids=["utf-16", "late"])
@pytest.mark.parametrize("part", ["word/document.xml", "word/other.bin", SHEET])
def test_entities_are_refused_wherever_they_are_declared(read, before, encoding, part):
    with pytest.raises(rabbet.InvalidRequest, match="DOCTYPE"):
        read("a.docx", archive({part: f'{before}<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>'.encode(encoding)}))


def test_smartart_is_read_and_so_is_a_document_that_declares_only_what_it_uses(read):
    data = edited(docx(paragraph("Staff")), "word/document.xml", lambda xml: xml.replace(b"xmlns:r=", b"xmlns:x="))
    with zipfile.ZipFile(file := io.BytesIO(data), "a") as package:
        package.writestr("word/diagrams/data1.xml", "<data><p><t>A</t><t>da</t></p><p/><p><t>Bo</t></p></data>")
    assert read("a.docx", file.getvalue()).text == "Staff\n\n[Diagram: Ada; Bo]"


def test_a_cell_that_is_merged_over_rows_stands_in_each(read):
    merges = b'</sheetData><mergeCells><mergeCell ref="A1:B3"/><mergeCell ref="D1:D2"/></mergeCells>'
    data = xlsx(A=[["Ada", None, 1, "=1+1"], [None, None, 2], [], [None, None, 3]])
    data = edited(data, SHEET, lambda xml: xml.replace(b"</sheetData>", merges))
    assert read("a.xlsx", data).text == "Sheet: A\nAda |  | 1 | =1+1\nAda |  | 2 | =1+1\n |  | 3"


def test_a_row_of_formulas_under_a_merged_cell_has_it_too(read):
    merges = b'</sheetData><mergeCells><mergeCell ref="A1:A2"/><mergeCell ref="D1:D2"/></mergeCells>'
    data = xlsx(A=[["Ada", 1, None, "=1+1"], [None, "=2+2"]], B=[[None, 5]])
    data = edited(data, SHEET, lambda xml: xml.replace(b"</sheetData>", merges))
    assert read("a.xlsx", data).text == "Sheet: A\nAda | 1 |  | =1+1\nAda | =2+2 |  | =1+1\n\nSheet: B\n | 5"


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
    "mixed.docx": (lambda: docx(paragraph("Terms:") + "<w:altChunk/>"), "in another format"),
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
