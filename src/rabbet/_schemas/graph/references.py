"""The one resolver of `$ref`, within one document. Nothing is ever fetched."""

import json
import re
from collections.abc import Container, Iterator
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin

from rabbet._json.pointers import step, steps_of
from rabbet._schemas.graph.node import LISTED, ONE

LATEST = 2020
LATEST_URI = "https://json-schema.org/draft/2020-12/schema"
_DRAFT = re.compile(r"json-schema\.org/draft(?:-0([3-7])|/(2019|2020))")
_DATA = {"enum", "const", "default", "examples"}
_BY_NAME = {"properties", "patternProperties", "dependencies", "dependentSchemas", "definitions", "$defs"}
_HOLD_SCHEMAS = ONE | LISTED | {"contentSchema"}


class Resource(NamedTuple):
    """The root, or a subschema with an identifier of its own."""

    uri: str
    path: str
    draft: int


class Place(NamedTuple):
    """A subschema, and where it stands in its document."""

    schema: Any
    path: str
    resource: Resource

    def child(self, schema: Any, steps: str) -> "Place":
        """`steps` is a JSON Pointer from here."""
        path, resource = self.path + steps, self.resource
        if isinstance(schema, dict) and ("$id" in schema or "id" in schema):
            draft = _draft(schema, resource.draft)
            if address := _identifier(schema, draft).partition("#")[0]:
                resource = Resource(_join(resource.uri, address), path, draft)
        return Place(schema, path, resource)


class Document:
    def __init__(self, schema: Any) -> None:
        draft = _draft(schema, LATEST) if isinstance(schema, dict) else LATEST
        self.root = Place(None, "", Resource("", "", draft)).child(schema, "")

    def resolve(self, reference: str, origin: Resource) -> Place | None:
        address, _, fragment = reference.partition("#")
        uri = _join(origin.uri, address) if address else origin.uri
        found = self._find(uri, unquote(fragment))
        # Generators give subschemas identifiers, and still mean the whole file by `#`.
        return found if found or address else self._find(self.root.resource.uri, unquote(fragment))

    @cached_property
    def dynamic_anchors(self) -> dict[str, dict[str, str]]:
        """For each resource's URI, the paths of its dynamic anchors by name. A recursive anchor has no name."""
        anchors: dict[str, dict[str, str]] = {}
        for place in self.places.values():
            if (name := dynamic_anchor(place)) is not None:
                anchors.setdefault(place.resource.uri, {})[name] = place.path
        return anchors

    @cached_property
    def places(self) -> dict[str, Place]:
        return {place.path: place for place in _subschemas(self.root)}

    @cached_property
    def _named(self) -> dict[tuple[str, str], Place]:
        named: dict[tuple[str, str], Place] = {}
        for place in self.places.values():
            schema, resource = place.schema, place.resource
            names = [schema.get("$anchor"), schema.get("$dynamicAnchor")]
            names += [name.partition("#")[2] for name in (schema.get("$id"), schema.get("id")) if isinstance(name, str)]
            for name in names:
                if name and isinstance(name, str):
                    named.setdefault((resource.uri, name), place)
            if place.path == resource.path:
                named.setdefault((resource.uri, ""), place)
        return named

    def _find(self, uri: str, fragment: str) -> Place | None:
        place = self.root if uri == self.root.resource.uri else self._named.get((uri, ""))
        if place and (not fragment or fragment.startswith("/")):
            place = _follow(place, fragment)
        elif fragment:
            place = None
        return place or self._named.get((uri, fragment))


def declares_draft(schema: Any) -> bool:
    return isinstance(schema, dict) and isinstance(schema.get("$schema"), str)


def dynamic_anchor(place: Place) -> str | None:
    if not isinstance(place.schema, dict):
        return None
    name = "" if place.schema.get("$recursiveAnchor") is True else place.schema.get("$dynamicAnchor")
    return name if isinstance(name, str) else None


def bundled(document: Any, path: str) -> Any:
    """The part at this JSON Pointer. What it refers to elsewhere in the document comes along, under `$defs`."""
    whole = Document(document)
    start = _follow(whole.root, path)
    assert start, "callers have found the part"
    if not isinstance(start.schema, dict) or not path:
        return start.schema
    own = start.schema["$defs"] if isinstance(start.schema.get("$defs"), dict) else {}
    # A schema in a wrapper, or with an identifier of its own, means itself by `#`.
    is_part = not {"$defs", "definitions", "properties"}.isdisjoint(steps_of(path))
    names: dict[str, str] = {}  # by the target's path
    taken, needed = set(own), list[Place]()

    def copy(place: Place) -> Any:
        twin = place._replace(schema=json.loads(json.dumps(place.schema)))
        for part in _subschemas(twin):
            if isinstance(reference := part.schema.get("$ref"), str):
                part.schema["$ref"] = redirect(reference, part.resource)
        return twin.schema

    def redirect(reference: str, origin: Resource) -> str:
        target = whole.resolve(reference, origin)
        if target is None or not (target.path or is_part) or origin != whole.root.resource:
            return reference
        if f"{target.path}/".startswith(f"{start.path}/"):
            return "#" + target.path.removeprefix(start.path).replace("%", "%25")
        if target.path not in names:
            name = (steps_of(target.path) or ["root"])[-1]
            while name in taken:
                name += "_"
            taken.add(name)
            names[target.path] = name
            needed.append(target)
        return "#/$defs" + step(names[target.path]).replace("%", "%25")

    schema = copy(start)
    if definitions := {names[place.path]: copy(place) for place in needed}:  # `needed` grows as it is read
        schema["$defs"] = (schema["$defs"] if own else {}) | definitions
    return {"$schema": document["$schema"]} | schema if declares_draft(document) else schema


def inlined(schema: dict[str, Any], without: Container[str]) -> dict[str, Any]:
    """With each reference replaced by its target, and `without` these keywords.

    A recursive schema keeps its references, since its definitions would otherwise be there twice.
    """
    document = Document(schema)
    recursive = False

    def copy(part: Any, above: tuple[str, ...] | None) -> Any:
        """`above` has the paths of the targets that are being written out. With None, references stay."""
        nonlocal recursive
        if not isinstance(part, dict):
            return [copy(each, above) for each in part] if isinstance(part, list) else part
        part = {key: value for key, value in part.items() if key not in without and key != "$defs"}
        for key, value in part.items():
            if key in _HOLD_SCHEMAS:
                part[key] = copy(value, above)
            elif key in ("properties", "patternProperties"):
                part[key] = {name: copy(each, above) for name, each in value.items()}
        target = document.resolve(part["$ref"], document.root.resource) if "$ref" in part else None
        if target is None or above is None:
            return part
        if target.path in above:
            recursive = True
            return part
        del part["$ref"]
        return copy(target.schema, (*above, target.path)) | part

    whole: dict[str, Any] = copy(schema, ())
    if recursive:
        whole = copy(schema, None) | {"$defs": {key: copy(part, None) for key, part in schema["$defs"].items()}}
    return whole


def _follow(place: Place, pointer: str) -> Place | None:
    for name in steps_of(pointer):
        try:
            place = place.child(place.schema[int(name) if isinstance(place.schema, list) else name], step(name))
        except (LookupError, TypeError, ValueError):
            return None
    return place


def _subschemas(place: Place) -> Iterator[Place]:
    """Also under unknown keywords, where people keep definitions too."""
    if not isinstance(place.schema, dict):
        return
    yield place
    for keyword, value in place.schema.items():
        if keyword in _DATA or not isinstance(value, dict | list):
            continue
        if isinstance(value, list) or keyword in _BY_NAME:
            for name, child in enumerate(value) if isinstance(value, list) else value.items():
                yield from _subschemas(place.child(child, step(keyword) + step(name)))
        else:
            yield from _subschemas(place.child(value, step(keyword)))


def _draft(schema: dict[str, Any], otherwise: int) -> int:
    named = _DRAFT.search(str(schema.get("$schema", "")))
    return max(4, int(named[1] or named[2])) if named else otherwise


def _identifier(schema: dict[str, Any], draft: int) -> str:
    identifier = schema.get("id" if draft == 4 else "$id")
    return identifier if isinstance(identifier, str) else ""


def _join(base: str, address: str) -> str:
    try:
        return urldefrag(urljoin(base, address)).url
    except ValueError:  # no URI at all, so it is only equal to itself
        return address
