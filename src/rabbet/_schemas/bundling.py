"""Takes one schema out of a larger document, so that a model is shown none of the rest."""

from typing import Any

from rabbet._json.pointers import step, steps_of
from rabbet._schemas.references import BY_NAME, DATA, Document, Place, declares_draft

_DEFINITIONS = ("$defs", "definitions")


def bundled(document: Any, path: str) -> Any:
    """The part at this JSON Pointer. What it refers to elsewhere in the document comes along, under `$defs`."""
    whole = Document(document)
    start = whole.root
    for name in steps_of(path):
        start = start.child(start.schema[int(name) if isinstance(start.schema, list) else name], step(name))
    if not isinstance(start.schema, dict) or not path:
        return start.schema
    bundle = _Bundle(whole, start)
    schema, definitions = bundle.copy(start), {}
    for name, place in bundle.needed:  # grows as it is read
        definitions[name] = bundle.copy(place)
    if definitions:
        schema["$defs"] = {**bundle.own_definitions(schema), **definitions}
    return {"$schema": document["$schema"]} | schema if declares_draft(document) else schema


class _Bundle:
    def __init__(self, whole: Document, start: Place) -> None:
        self._whole, self._start = whole, start
        self._names: dict[str, str] = {}
        self._taken = set(self.own_definitions(start.schema))
        self.needed: list[tuple[str, Place]] = []

    @staticmethod
    def own_definitions(schema: dict[str, Any]) -> dict[str, Any]:
        return own if isinstance(own := schema.get("$defs"), dict) else {}

    def copy(self, place: Place, *, by_name: bool = False) -> Any:
        part = place.schema
        if isinstance(part, list):
            return [self.copy(place.child(each, step(index))) for index, each in enumerate(part)]
        if not isinstance(part, dict):
            return part
        return {key: self._member(place, key, by_name) for key in part}

    def _member(self, place: Place, key: str, by_name: bool) -> Any:
        value = place.schema[key]
        if key == "$ref" and isinstance(value, str):
            return self._reference(value, place)
        if key in DATA and not by_name:
            return value
        return self.copy(place.child(value, step(key)), by_name=key in BY_NAME and not by_name)

    def _reference(self, reference: str, origin: Place) -> str:
        target = self._whole.resolve(reference, origin.resource)
        # A schema in a wrapper, or with an identifier of its own, means itself by `#`.
        is_part = not set(steps_of(self._start.path)).isdisjoint((*_DEFINITIONS, "properties"))
        if target is None or (not target.path and not is_part) or origin.resource != self._whole.root.resource:
            return reference
        if f"{target.path}/".startswith(f"{self._start.path}/"):
            return "#" + target.path.removeprefix(self._start.path).replace("%", "%25")
        if target.path not in self._names:
            name = (steps_of(target.path) or ["root"])[-1]
            while name in self._taken:
                name += "_"
            self._taken.add(name)
            self._names[target.path] = name
            self.needed.append((name, target))
        return "#/$defs" + step(self._names[target.path]).replace("%", "%25")
