"""YAML as JSON data: `no`, `on`, `2024-01-31`, `12:30` and `007` are text, and `1e3` is a number."""

import re
from typing import Any

import yaml

from rabbet._schemas.errors import brief

_MAX_REPEATED = 500_000  # values that aliases may add, since each can repeat the last many times
_NUMBER = re.compile(r"[-+]?(?:(0|[1-9][0-9]*)|(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)")
_WORDS = {"true": True, "false": False, "null": None}
_CONSTANTS = {"": None, "~": None} | {spell(w): v for w, v in _WORDS.items() for spell in (str, str.title, str.upper)}
# Web pages indent with no-break spaces, which YAML would take for a part of the key.
_LAYOUT = re.compile(r"^[ \xa0]*(?:-[ \xa0]+)*(?:[$\w-]+:[ \xa0]+)?", re.MULTILINE)
_PLAIN, _STANDARD = "plain", "tag:yaml.org,2002:"


class _Loader(yaml.BaseLoader):
    """Leaves untagged scalars to `_scalar`, since PyYAML would read them by YAML 1.1."""

    def resolve(self, kind: type, value: Any, implicit: Any) -> Any:
        return _PLAIN if kind is yaml.ScalarNode and implicit[0] else super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]


def parse_yaml(text: str) -> Any:
    """Raises ValueError with the rest of a sentence about the file."""
    text = _LAYOUT.sub(lambda found: found[0].replace("\xa0", " "), text)
    try:
        root = yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        cause = ", ".join(filter(None, (error.context, error.problem)))
        cause = "indent with spaces, not tabs" if "character '\\t'" in cause else cause
        raise ValueError(f"is not YAML{_line(error.problem_mark)}: {cause}") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ValueError(f"has a control character on line {line}") from error
    if root is None:
        raise ValueError("is empty")
    return _Values().of(root)


class _Values:
    def __init__(self) -> None:
        self._seen: set[yaml.Node] = set()
        self._repeated = 0

    def of(self, node: yaml.Node) -> Any:
        self._repeated += node in self._seen
        self._seen.add(node)
        if self._repeated > _MAX_REPEATED:
            raise ValueError(f"has aliases that repeat more than {_MAX_REPEATED:,} values: use $ref instead")
        if node.tag != _PLAIN and node.tag.removeprefix(_STANDARD) not in ("str", "seq", "map", "int", "float", "bool"):
            raise ValueError(f"has the tag {brief(node.tag)}{_line(node.start_mark)}, which JSON has nothing for")
        if isinstance(node, yaml.SequenceNode):
            return [self.of(item) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node)
        return node.value if node.tag == f"{_STANDARD}str" else _scalar(node.value)

    def _mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        found: dict[str, Any] = {}
        own: set[str] = set()
        for key, value in node.value:
            at = _line(key.start_mark)
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"has a key that is not text{at}")
            if key.value in own:
                raise ValueError(f"has the key {brief(key.value)} a second time{at}, so one would be lost")
            if key.value in ("$ref", "pattern", "const") and (value.tag, value.value) == (_PLAIN, ""):
                raise ValueError(f"has nothing after {key.value}{at}: put its value in quotes, as # starts a comment")
            own.add(key.value)
            if (key.tag, key.value) != (_PLAIN, "<<"):
                found[key.value] = self.of(value)
                continue
            for merged in map(self.of, value.value if isinstance(value, yaml.SequenceNode) else [value]):
                if not isinstance(merged, dict):
                    raise ValueError(f"merges what is no mapping{at}")
                found |= {name: each for name, each in merged.items() if name not in found}
        return found


def _scalar(text: str) -> Any:
    if number := _NUMBER.fullmatch(text):
        return int(text) if number[1] else float(text)
    return _CONSTANTS.get(text, text)


def _line(mark: Any) -> str:
    return f" on line {mark.line + 1}" if mark else ""
