"""Merges the parts' values: objects by key, lists without the overlap's repeats, and the rest by vote."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product, takewhile
from typing import Any

from rabbet._documents.document import Document, Span
from rabbet._documents.locate import Leaf, Locator, Reading, Tree, readings_of, tree_of
from rabbet._documents.schemas import Rules
from rabbet._json.pointers import step
from rabbet._json.values import comparable
from rabbet._schemas.digits import dumps, exact_value


@dataclass(frozen=True)
class Conflict:
    """Parts of a document gave different values for one field."""

    path: str
    """A JSON Pointer into the value."""
    values: tuple[Any, ...]
    """As JSON data. The first is the one that was kept."""
    spans: tuple[Span, ...]
    """Where each stands. For one that is not in the text, the whole part that gave it."""


@dataclass
class Merged:
    value: Any = None
    sources: dict[str, Span] = field(default_factory=dict)
    conflicts: list[Conflict] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # the paths that are required, and that no part states


def merge(document: Document, values: Iterable[tuple[Span, Any]], rules: Rules) -> Merged:
    """The parts come in the document's order."""
    tree, last = None, None
    for part, value in values:
        Locator(document, part).locate(new := tree_of(value, rules, part))
        tree = _Boundary(document, last, part).merge(tree, new, rules) if last else _without_empty(new)
        last = part
    merged = Merged()
    merged.value = _settle(tree, rules, "", document, merged)
    return merged


def sources_of(document: Document, value: Any) -> dict[str, Span]:
    """Of a value that was read from the whole document at once."""
    rules, whole, merged = Rules([]), document.span(0, len(document.text)), Merged()
    Locator(document, whole).locate(tree := tree_of(value, rules, whole))
    _settle(tree, rules, "", document, merged)
    return merged.sources


class _Boundary:
    """Where one part meets the next. `old` is always what is merged so far, and `new` what the later part gave."""

    def __init__(self, document: Document, earlier: Span, later: Span) -> None:
        self._earlier, self._later = earlier, later
        self._shares_text = bool(document.text[later.start : earlier.end].strip())

    def merge(self, old: Tree, new: Tree, rules: Rules) -> Tree:
        if old is None or new is None:
            return _without_empty(new) if old is None else old
        if isinstance(old, dict) and isinstance(new, dict):
            return old | {key: self.merge(old.get(key), member, rules.member(key)) for key, member in new.items()}
        if isinstance(old, list) and isinstance(new, list):
            return self._join(old, [item for item in map(_without_empty, new) if _states(item)], rules.item)
        return Leaf([*_as_leaf(old, self._earlier).readings, *_as_leaf(new, self._later).readings])

    def _join(self, old: list[Tree], new: list[Tree], rules: Rules) -> list[Tree]:
        recent = [*takewhile(self._is_recent, reversed(old))][::-1]
        del old[len(old) - len(recent) :]
        pairs = self._pair(recent, new, rules)
        before: dict[int, list[Tree]] = {}  # what only the later part read, by the record that follows it
        waiting: list[Tree] = []
        for index, item in enumerate(new):
            if index in pairs:
                recent[pairs[index]] = self.merge(recent[pairs[index]], item, rules)
                before[pairs[index]], waiting = waiting, []
            elif index or not self._is_fragment(item, recent, rules):
                waiting.append(item)
        if recent and len(recent) - 1 not in pairs.values() and self._is_fragment(recent[-1], new, rules):
            recent.pop()
        old += [each for index, item in enumerate(recent) for each in (*before.get(index, ()), item)] + waiting
        return old

    def _is_fragment(self, item: Tree, others: list[Tree], rules: Rules) -> bool:
        """Whether a part's edge cut it, and a record that the other part read has all that it states."""
        if not isinstance(item, dict) or _needed(rules) <= (stated := _stated(item)).keys():
            return False
        records = (other for other in others if isinstance(other, dict))
        return any(self._in_overlap(item)) and any(stated.items() <= _stated(other).items() for other in records)

    def _is_recent(self, item: Tree) -> bool:
        return any(reading.part.end >= self._earlier.start for reading in readings_of(item))

    def _pair(self, old: list[Tree], new: list[Tree], rules: Rules) -> dict[int, int]:
        """By the index of a new record, that of the old one which it is."""
        pairs: dict[int, int] = {}
        for at, index in (*self._same_place(old, new), *self._same_value(old, new)):
            if index not in pairs and at not in pairs.values():
                pairs[index] = at
        if old and new and 0 not in pairs and len(old) - 1 not in pairs.values() and _halves(old[-1], new[0], rules):
            pairs[0] = len(old) - 1
        return pairs

    def _same_place(self, old: list[Tree], new: list[Tree]) -> list[tuple[int, int]]:
        """The best first."""
        near = ([at for at, item in enumerate(items) if any(self._in_overlap(item))] for items in (old, new))
        scored = ((_agreement(old[at], new[index]), at, index) for at, index in product(*near))
        return [(at, index) for _, at, index in sorted((-score, at, index) for score, at, index in scored if score > 0)]

    def _same_value(self, old: list[Tree], new: list[Tree]) -> Iterator[tuple[int, int]]:
        """For records that were found at another mention in one part, or that are not in the text at all."""
        olds, news = ([_identity(_plain(item)) for item in items] for items in (old, new))
        for at, index in product(reversed(range(len(old))), range(len(new))):
            if olds[at] == news[index] and any(_all(self._in_overlap(each)) for each in (old[at], new[index])):
                yield at, index
        runs = (size for size in range(min(len(old), len(new)), 0, -1) if olds[-size:] == news[:size])
        for index in range(size := next(runs, 0) * self._shares_text):
            if not (self._in_overlap(old[index - size]) or self._in_overlap(new[index])):
                yield len(old) - size + index, index

    def _in_overlap(self, item: Tree) -> list[bool]:
        """For each of its values that was found in the text."""
        return [span.end > self._later.start and span.start < self._earlier.end for span in _spans(item)]


def _all(tests: list[bool]) -> bool:
    return bool(tests) and all(tests)


def _spans(tree: Tree) -> list[Span]:
    return [reading.span for reading in readings_of(tree) if reading.span]


def _touch(first: Span | None, second: Span | None) -> bool:
    return first is not None and second is not None and first.start < second.end and second.start < first.end


def _agreement(old: Tree, new: Tree) -> float:
    """Above 0 if more of their fields were read from the same place than from different ones."""
    if isinstance(old, dict) and isinstance(new, dict):
        return sum(_agreement(old[key], new[key]) for key in old.keys() & new.keys())
    if not ((olds := _spans(old)) and (news := _spans(new))):
        return 0
    if any(_touch(*pair) for pair in product(olds, news)):
        return 1
    if not (isinstance(old, Leaf) and isinstance(new, Leaf)):
        return 0
    return -0.4 if _identity(_plain(old)) == _identity(_plain(new)) else -0.9  # an equal one may be misplaced


def _halves(old: Tree, new: Tree, rules: Rules) -> bool:
    """Whether they are the two ends of a record that is longer than the overlap."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return False
    olds, news = _stated(old), _stated(new)
    agree = all(olds[key] == news[key] for key in olds.keys() & news.keys() if isinstance(old[key], Leaf))
    return agree and bool(_needed(rules) & (olds.keys() ^ news.keys()))


def _needed(rules: Rules) -> set[str]:
    return {key for key in rules.required if not rules.member(key).allows_null and rules.member(key).empty != []}


def _stated(record: dict[str, Tree]) -> dict[str, Hashable]:
    return {key: _identity(_plain(member)) for key, member in record.items() if _states(member)}


def _states(tree: Tree) -> bool:
    return any(reading.value != "" for reading in readings_of(tree))


def _without_empty(tree: Tree) -> Tree:
    """A model that has nothing to list may still write one record of nulls."""
    if isinstance(tree, dict):
        return {key: _without_empty(member) for key, member in tree.items()}
    return [_without_empty(item) for item in tree if _states(item)] if isinstance(tree, list) else tree


def _as_leaf(tree: Tree, part: Span) -> Leaf:
    """Parts may take different branches of a union."""
    return tree if isinstance(tree, Leaf) else Leaf([Reading(_plain(tree), part)])


def _plain(tree: Tree) -> Any:
    if isinstance(tree, dict):
        return {key: _plain(member) for key, member in tree.items() if member is not None}
    if isinstance(tree, Leaf):
        return _ranked(tree)[0].value
    return None if tree is None else list(map(_plain, tree))


def _identity(value: Any) -> Hashable:
    return value if isinstance(value, str) else comparable(exact_value(dumps(value)))


def _ranked(leaf: Leaf) -> list[Reading]:
    """One for each value. What is in the text wins, then what is not 0 or false, then the commonest, then the first."""
    if len(leaf.readings) == 1:
        return leaf.readings
    stated = [each for each in leaf.readings if each.value != ""] or leaf.readings
    groups: dict[Hashable, list[Reading]] = {}
    for reading in stated:
        if not _is_cut(reading, stated):
            groups.setdefault(_identity(reading.value), []).append(reading)

    def rank(key: Hashable) -> tuple[bool, bool, int]:
        return not any(each.span for each in groups[key]), key in (0, comparable(False)), -len(groups[key])

    return [min(groups[key], key=lambda each: not each.span) for key in sorted(groups, key=rank)]


def _is_cut(reading: Reading, others: list[Reading]) -> bool:
    """Whether another part read on at the same place, beyond this one's edge."""
    span, part = reading.span, reading.part
    longer = (each.span for each in others if span and each.span and _touch(span, each.span))
    return span is not None and any(
        (each.start < part.start or each.end > part.end) and each.end - each.start > span.end - span.start
        for each in longer
    )


def _settle(tree: Tree, rules: Rules, path: str, document: Document, merged: Merged) -> Any:
    """The JSON value. Its sources and conflicts go into `merged`."""
    if isinstance(tree, Leaf):
        kept, *others = readings = _ranked(tree)
        if kept.span and document.text[kept.span.start : kept.span.end] == kept.value:
            merged.sources[path] = kept.span
        if others:
            values, spans = zip(*((each.value, each.span or each.part) for each in readings), strict=True)
            merged.conflicts.append(Conflict(path, values, spans))
        return kept.value
    if isinstance(tree, list):
        if rules.is_unique:
            firsts: dict[Hashable, Tree] = {}
            tree = [item for item in tree if firsts.setdefault(_identity(_plain(item)), item) is item]
        return [_settle(item, rules.item, path + step(at), document, merged) for at, item in enumerate(tree)]
    if tree is None or (path and not _states(tree) and rules.allows_null):
        merged.missing += [path] * (not rules.allows_null and rules.empty is None)
        return None if rules.allows_null else rules.empty
    kept_keys = (key for key in tree if key in rules.required or _states(tree[key]) or tree[key] == [])
    return {key: _settle(tree[key], rules.member(key), path + step(key), document, merged) for key in kept_keys}
