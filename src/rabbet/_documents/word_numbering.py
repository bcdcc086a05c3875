"""The numbers of a Word document's clauses, headings and list items. The file holds only the rules for them."""

import re
from dataclasses import dataclass
from typing import Any

_LEVELS = 9
_LONGEST = 100  # characters of a level's pattern, such as "Article %1."
_SPELT = range(1, 500)  # the numbers that are written in letters or Roman numerals
_ROMAN = (
    ("", "c", "cc", "ccc", "cd"),
    ("", "x", "xx", "xxx", "xl", "l", "lx", "lxx", "lxxx", "xc"),
    ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix"),
)
W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"


@dataclass(frozen=True)
class _Level:
    pattern: str
    form: str  # such as "lowerRoman" or "bullet"
    start: int
    restarts: bool  # whether a list begins at `start`, though another with its definition came before
    reset_by: int  # how many levels, from the top, begin its count anew
    is_legal: bool  # whether it shows the numbers above it as digits


class Numbering:
    """Counts paragraphs in the order in which it is given them. Lists that have one definition count together."""

    def __init__(self, numbering: Any, styles: Any) -> None:
        definitions = {each.get(f"{W}abstractNumId"): each for each in numbering.iter(f"{W}abstractNum")}
        linked = {name: each for each in definitions.values() if (name := _value(each, "styleLink"))}
        definitions = {key: linked.get(_value(each, "numStyleLink"), each) for key, each in definitions.items()}
        self._lists = {
            each.get(f"{W}numId"): (each, definitions[key])
            for each in numbering.iter(f"{W}num")
            if (key := _value(each, "abstractNumId")) in definitions
        }
        self._styles = {each.get(f"{W}styleId"): _settings(each, "basedOn") for each in styles.iter(f"{W}style")}
        self._levels: dict[str, list[_Level]] = {}  # of the lists so far
        self._counts: dict[Any, dict[int, int]] = {}  # by definition and level
        self._begun: set[tuple[str, int]] = set()  # lists, with a level

    def label(self, paragraph: Any) -> str:
        """Empty if the paragraph has none."""
        list_id, depth = self._place(paragraph)
        if list_id not in self._lists or depth not in range(_LEVELS):
            return ""
        if list_id not in self._levels:
            self._levels[list_id] = [_level(*self._lists[list_id], at) for at in range(_LEVELS)]
        counts, levels = self._count(list_id, depth), self._levels[list_id]
        own = levels[depth]
        numbers = {f"%{at + 1}": _written(counts[at], "" if own.is_legal else levels[at].form) for at in counts}
        text = "-" if own.form == "bullet" else re.sub(r"%\d", lambda found: numbers.get(found[0], ""), own.pattern)
        return text and f"{'  ' * depth}{text} "

    def _place(self, paragraph: Any) -> tuple[str, int]:
        """Its list and level: its own, or else those of its style or of one that this is based on."""
        list_id, depth, style = _settings(paragraph, "pPr/pStyle")
        for _ in range(_LEVELS + 1):
            inherited_list, inherited_depth, style = self._styles.get(style, ("", "", ""))
            list_id, depth = list_id or inherited_list, depth or inherited_depth
        return list_id, int(depth or 0)

    def _count(self, list_id: str, depth: int) -> dict[int, int]:
        counts = self._counts.setdefault(self._lists[list_id][1], {})
        for at, level in enumerate(self._levels[list_id]):
            if at < depth:
                counts.setdefault(at, level.start)
            elif at == depth:
                begins = at not in counts or (level.restarts and (list_id, at) not in self._begun)
                counts[at] = level.start if begins else counts[at] + 1
            elif depth < level.reset_by:
                counts.pop(at, None)
        self._begun.add((list_id, depth))
        return counts


def _settings(element: Any, style: str) -> tuple[str, str, str]:
    return _value(element, "pPr/numPr/numId"), _value(element, "pPr/numPr/ilvl"), _value(element, style)


def _level(own: Any, definition: Any, depth: int) -> _Level:
    override = own.find(f"{W}lvlOverride[@{W}ilvl='{depth}']")
    if override is None or (level := override.find(f"{W}lvl")) is None:
        level = definition.find(f"{W}lvl[@{W}ilvl='{depth}']")
    return _Level(
        pattern=_value(level, "lvlText")[:_LONGEST],
        form=_value(level, "numFmt"),
        start=int(_value(override, "startOverride") or _value(level, "start") or 0),
        restarts=bool(_value(override, "startOverride")),
        reset_by=int(_value(level, "lvlRestart") or depth),
        is_legal=level is not None and level.find(f"{W}isLgl") is not None,
    )


def _value(element: Any, path: str) -> str:
    """Of a setting below an element. Empty if either is missing."""
    found = None if element is None else element.find(W + path.replace("/", f"/{W}"))
    return "" if found is None else str(found.get(f"{W}val", ""))


def _written(number: int, form: str) -> str:
    """Other scripts' numerals, and numbers in words, become digits."""
    if form.endswith("Letter") and number in _SPELT:
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    elif form.endswith("Roman") and number in _SPELT:
        text = "".join(place[int(digit)] for place, digit in zip(_ROMAN, f"{number:03}", strict=True))
    else:
        text = {"none": "", "decimalZero": f"{number:02}"}.get(form, str(number))
    return text.upper() if form.startswith("upper") else text
