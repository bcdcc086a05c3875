"""Rewrites a Word document's XML into plain paragraphs and tables, where docx2python would lose or misread text."""

import re
from typing import Any

from lxml import etree

from rabbet._documents.document import Unreadable
from rabbet._documents.word_numbering import Numbering, W

_MAX_COLUMNS = 63  # Word's own limit
_STRICT = b"http://purl.oclc.org/ooxml/wordprocessingml/main"  # the same elements, in "Strict Open XML"
_EXPECTED = {"r": "http://schemas.openxmlformats.org/officeDocument/2006/relationships"}  # even where it is not used
_REMOVED = (f"{W}del", f"{W}moveFrom")  # with tracked changes
_RANGES = ("bookmark", "commentRange", "moveFromRange", "moveToRange")  # whose ends can stand between paragraphs
_NO_TEXT = [f"{W}tabs", f"{W}sdtPr", f"{W}sdtEndPr", *(W + name + end for name in _RANGES for end in ("Start", "End"))]
# Around a cell or within one, these would end its row.
_WRAPPERS = [W + name for name in ("sdt", "sdtContent", "customXml")]
_CHARACTERS = {f"{W}noBreakHyphen": "-", f"{W}cr": "\n", f"{W}ptab": "\t"}
_SUPERSCRIPTS = "//w:r[w:rPr/w:vertAlign/@w:val = 'superscript']/w:t"
_IN_FONT = "//w:r[w:rPr/w:rFonts/@w:ascii = $font]/w:t"
_PREFIXES = {"w": W.strip("{}")}
_RAISED = str.maketrans("0123456789+-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻")
_MATH = {"num": "({})/", "den": "({})", "sup": "^({})", "sub": "_({})", "deg": "[{}]", "rad": "√({})"}
# What these fonts show for a Latin-1 character.
_SYMBOLS = {
    "Symbol": str.maketrans(
        "abcdefghiklmnopqrstuwxyzDFGLPQSWXY£³¹»´¸¥®¬·Ö¢ÒÓÔâãä-°±ÙÚå",
        "αβχδεφγηικλμνοπθρστυωξψζΔΦΓΛΠΘΣΩΞΨ≤≥≠≈×÷∞→←•√′®©™®©™−°±∧∨∑",
    ),
    "Wingdings": str.maketrans("¨opqrxýþüûàèßJL", "☐☐☐☐☐☒☒☑✓✗→→←☺☹"),
    "Wingdings 2": str.maketrans("£QRSTPO", "☐☒☑☒☒✓✗"),
}


def parse(xml: bytes) -> Any:
    return etree.fromstring(xml.replace(_STRICT, W.strip("{}").encode()), etree.XMLParser(remove_comments=True))


def simplified(xml: bytes, numbering: Numbering) -> bytes:
    root = parse(xml)
    if any(int(width) > _MAX_COLUMNS for span in root.iter(f"{W}gridSpan") for width in span.values()):
        raise Unreadable(f"it is damaged: a cell spans more than {_MAX_COLUMNS} columns")
    if root.find(f".//{W}altChunk") is not None:
        raise Unreadable("some of its text is in another format, such as HTML: open it in Word, and save it again")
    etree.strip_elements(root, *_NO_TEXT)
    _accept_changes(root)
    _choose_alternatives(root)
    etree.strip_tags(root, *_WRAPPERS)
    _spell_out(root)
    _label_notes(root)
    for paragraph in root.iter(f"{W}p"):
        if label := numbering.label(paragraph):
            paragraph.insert(0, _run(paragraph, label))
    etree.strip_elements(root, f"{W}numPr")  # or the library would add numbers of its own
    for box in reversed([*root.iter(f"{W}txbxContent")]):
        anchor = next(box.iterancestors(f"{W}p"), box)
        for block in reversed([*box]):
            anchor.addnext(block)
    etree.cleanup_namespaces(root, _EXPECTED | root.nsmap, keep_ns_prefixes=[*_EXPECTED])
    return bytes(etree.tostring(root))


def _accept_changes(root: Any) -> None:
    """Removes what was deleted, and joins a paragraph whose end was deleted to the next."""
    for mark in reversed([*root.iter(*_REMOVED)]):
        if (settings := mark.getparent()).tag == f"{W}trPr":
            settings.getparent().clear()
        elif settings.tag == f"{W}rPr" and settings.getparent().tag == f"{W}pPr":
            if (paragraph := settings.getparent().getparent()) is not None:
                _remove_end(paragraph, settings.getparent())
        else:
            settings.remove(mark)


def _remove_end(paragraph: Any, settings: Any) -> None:
    """Before a table or at the end of a cell there is nothing to join. If no text is left there, no number is."""
    if (following := paragraph.getnext()) is not None and following.tag == f"{W}p":
        paragraph.remove(settings)
        paragraph.tag = f"{W}customXml"  # which is unwrapped later
        following.insert(0, paragraph)
    elif paragraph.find(f".//{W}r") is None:
        paragraph.remove(settings)


def _choose_alternatives(root: Any) -> None:
    """Text boxes and emoji are stored twice, for new programs and for old. An emoji is text only to the old."""
    for fallback in reversed([*root.iter("{*}Fallback")]):
        choices = fallback.getparent().findall("{*}Choice")
        is_the_text = _has_text(fallback) and not any(map(_has_text, choices))
        for unused in choices if is_the_text else [fallback]:
            unused.getparent().remove(unused)


def _has_text(element: Any) -> bool:
    return element.find(".//{*}t") is not None


def _spell_out(root: Any) -> None:
    for font in _SYMBOLS:  # or 5 μg would be 5 mg
        for text in root.xpath(_IN_FONT, font=font, namespaces=_PREFIXES):
            text.text = "".join(_typed(font, character) for character in text.text or "")
    for element in [*root.iter(*_CHARACTERS, f"{W}sym")]:
        font, code = element.get(f"{W}font", ""), int(element.get(f"{W}char", "FFFD"), 16)
        element.tag, element.text = f"{W}t", _CHARACTERS.get(element.tag) or _symbol(font, code)
    for text in root.xpath(_SUPERSCRIPTS, namespaces=_PREFIXES):  # or 10³ would be 103
        if re.fullmatch(r"[\d+−\- ]+", text.text or ""):
            text.text = text.text.translate(_RAISED)
    for formula in [*root.iter("{*}oMath")]:
        formula.getparent().replace(formula, _run(formula, _linear(formula)))


def _label_notes(root: Any) -> None:
    """And makes them plain paragraphs, since the library would take them for the cells of one row."""
    for kind in ("footnote", "endnote"):
        for mark in [*root.iter(f"{W}{kind}Reference")]:
            mark.tag, mark.text = f"{W}t", f"[{kind} {mark.get(f'{W}id')}]"
        for note in root.findall(W + kind):
            if note.get(f"{W}type", "normal") != "normal":  # the line above the notes
                root.remove(note)
            elif (first := note.find(f".//{W}p")) is not None:
                first.insert(0, _run(first, f"[{kind} {note.get(f'{W}id')}] "))
        etree.strip_tags(root, W + kind)


def _typed(font: str, character: str) -> str:
    """Word stores such a font's characters as Latin-1 or from U+F000 on, and other programs as what they mean."""
    return _symbol(font, ord(character)) if ord(character) >> 8 == 0xF0 else character.translate(_SYMBOLS[font])


def _symbol(font: str, code: int) -> str:
    if font not in _SYMBOLS and code < 0xD800 and "dings" not in font:
        return chr(max(code, ord(" ")))
    if font == "Symbol" and (same := chr(code & 0xFF)) in " 0123456789+=<>()[]/.,%":
        return same
    return chr(_SYMBOLS.get(font, {}).get(code & 0xFF, 0xFFFD))


def _linear(element: Any) -> str:
    """A formula on one line, in which a half does not become 12."""
    name = etree.QName(element).localname
    if name == "t":
        return str(element.text or "")
    inner = "".join(map(_linear, element.iterchildren("*")))
    if name == "d":
        return _sign(element, "begChr", "(") + inner + _sign(element, "endChr", ")")
    if name == "nary":
        return _sign(element, "chr", "∫") + inner
    if name in ("e", "mr") and (before := element.getprevious()) is not None and before.tag == element.tag:
        return f"{';' if name == 'mr' else ','} {inner}"
    return inner and _MATH.get(name, "{}").format(inner)


def _sign(element: Any, name: str, default: str) -> str:
    given = element.find(f"*/{{*}}{name}")
    return default if given is None else "".join(given.values())


def _run(beside: Any, text: str) -> Any:
    run = beside.makeelement(f"{W}r")
    etree.SubElement(run, f"{W}t").text = text
    return run
