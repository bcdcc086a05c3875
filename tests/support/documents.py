"""Makes PDF, Word and Excel files, and a backend that reads a ledger as a faultless model would."""

import io
import json
import re
import zipfile

import openpyxl

from rabbet._backends.backend import Capabilities
from rabbet._chat.model import Model
from rabbet._core.errors import ContextOverflow
from rabbet._core.events import Finish, TextDelta, Usage

PICTURE = "q 595 0 0 842 0 0 cm BI /W 2 /H 1 /CS /G /BPC 8 /F /AHx ID 00FF> EI Q"
DRAWING = "100 100 200 200 re f"


def lines(text):
    """The operators that show a text on a page."""
    shown = (re.sub(r"([\\()])", r"\\\1", line) for line in text.split("\n"))
    return "BT /F 11 Tf 15 TL 60 790 Td\n" + "".join(f"({line}) '\n" for line in shown) + "ET"


def pdf(*pages, field=None, trailer=""):
    """Each page is its operators. `field` is typed into a form on the first."""
    font = "/Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >> >>"
    form = f"/AcroForm << /Fields [3 0 R] /DR << {font} >> /NeedAppearances true >>" if field else ""
    widget = f"/Type /Annot /Subtype /Widget /FT /Tx /T (a) /V ({field}) /F 4 /Rect [60 600 300 620] /DA (/F 11 Tf 0 g)"
    kids = " ".join(f"{4 + 2 * number} 0 R" for number in range(len(pages)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {form} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        f"<< {widget if field else ''} >>",
    ]
    for number, content in enumerate(pages):
        own = f"/Contents {5 + 2 * number} 0 R {'/Annots [3 0 R]' if field and not number else ''}"
        objects.append(f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 595 842] /Resources << {font} >> {own} >>")
        objects.append(f"<< /Length {len(content)} >>\nstream\n{content}\nendstream")
    text, table = "%PDF-1.4\n%âãÏÓ\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    end = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(text)}\n%%EOF\n"
    return (text + table + end).encode("cp1252")


def archive(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in files.items():
            file.writestr(name, content)
    return packed.getvalue()


def paragraph(text):
    return f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>"


def docx(body, **parts):
    """`parts` are the contents of such as `header` and `footnotes`."""
    base = "http://schemas.openxmlformats.org"
    kinds = f"{base}/officeDocument/2006/relationships"
    spaces = {"w": f"{base}/wordprocessingml/2006/main", "mc": f"{base}/markup-compatibility/2006", "r": kinds}
    declared = " ".join(f'xmlns:{prefix}="{uri}"' for prefix, uri in spaces.items())

    def related(targets):
        each = (f'<Relationship Id="{kind}" Type="{kinds}/{kind}" Target="{to}"/>' for kind, to in targets.items())
        return f'<Relationships xmlns="{base}/package/2006/relationships">{"".join(each)}</Relationships>'

    files = {
        "_rels/.rels": related({"officeDocument": "word/document.xml"}),
        "word/_rels/document.xml.rels": related({name: f"{name}.xml" for name in parts}),
    }
    for name, content in {"document": f"<w:body>{body}</w:body>", **parts}.items():
        tag = {"header": "hdr", "footer": "ftr"}.get(name, name)
        files[f"word/{name}.xml"] = f"<w:{tag} {declared}>{content}</w:{tag}>"
    return archive(files)


def xlsx(**sheets):
    """A cell is a value, or a value with its number format. As openpyxl saves them, formulas have no results."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for number, row in enumerate(rows, 1):
            for column, given in enumerate(row, 1):
                cell = sheet.cell(number, column, given[0] if isinstance(given, tuple) else given)
                cell.number_format = given[1] if isinstance(given, tuple) else cell.number_format
    book.save(file := io.BytesIO())
    return file.getvalue()


def edited(data, name, change):
    with zipfile.ZipFile(io.BytesIO(data)) as file:
        return archive({each: change(file.read(each)) if each == name else file.read(each) for each in file.namelist()})


LINE = {"type": "object", "properties": {"item": {"type": "string"}, "price": {"type": "number"}}}
LEDGER = {
    "type": "object",
    "properties": {
        "owner": {"type": "string"},
        "lines": {"type": "array", "items": LINE | {"required": ["item", "price"]}, "minItems": 1},
    },
    "required": ["owner", "lines"],
}


def read_ledger(text):
    """Of "Owner: Ada." and of lines such as "Bought tea, for 3.", with null for the half of one that is cut off."""
    found = re.findall(r"Bought (\w+),(?:\s+for (\d+)\.)?|for (\d+)\.", text)
    entries = [{"item": item or None, "price": int(a or b) if a or b else None} for item, a, b in found]
    return {"owner": next(iter(re.findall(r"Owner: (\w+)\.", text)), None), "lines": entries}


class Reading:
    """A token is a character, and an image takes 200. A reply is cut off where the context ends."""

    def __init__(self, read, context, images):
        self.capabilities = Capabilities(grammar=True, images=images, logprobs=False, slots=4, context=context)
        self.identity = lambda: "reader"
        self.close = lambda: None
        self.read, self.turns = read, []

    def count_tokens(self, turn):
        return sum(len(each.preamble) + len(each.text) + 200 * len(each.images) for each in turn.messages)

    def start(self, turn, queue):
        self.turns.append(turn)
        text, prompt = json.dumps(self.read(turn.messages[-1].text)), self.count_tokens(turn)
        if (room := self.capabilities.context - prompt) <= 0:
            raise ContextOverflow(prompt, self.capabilities.context)
        queue.put(TextDelta(text[:room]))
        queue.put(Finish("length" if len(text) > room else "stop", Usage(prompt_tokens=prompt)))


def reading_model(read=read_ledger, *, context=2000, images=False):
    return Model(Reading(read, context, images))


def ledger(count):
    return "Owner: Ada.\n" + "\n".join(f"Bought thing{number}, for {number + 1}." for number in range(count))
