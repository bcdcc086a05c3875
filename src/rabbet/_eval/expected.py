"""Expected values are held against the schema: the model could never be right about one that does not fit."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import jsonschema_rs

from rabbet._batch.fields import Field, Shape, name_of
from rabbet._core.errors import InvalidRequest
from rabbet._eval.values import brief, is_empty, places
from rabbet._schemas.schema import Schema
from rabbet._schemas.validator import cause_of, graph_validator, validate

# These can refuse a value only because a part of it is left out.
_ABOUT_THE_WHOLE = {"required", "dependentRequired", "minProperties", "minItems", "uniqueItems", "contains"}
_ABOUT_THE_WHOLE |= {"oneOf", "not", "if", "unevaluatedProperties"}
_FORMS = {"date": "2024-03-15", "date-time": "2024-03-15T14:30:00Z", "time": "14:30:00Z"}
_MAX_EXPONENT = 1000  # the validator writes a number out in full


def unlabelled(values: Iterable[Any], shape: Shape) -> set[Field]:
    """The fields that the schema requires, and that no row mentions."""
    mentioned, required = set[Field](), set[Field]()
    for value in values:
        for field, _, part in places(value, shape):
            mentioned.add(field)
            if isinstance(part, dict) and not (field and is_empty(part)):
                here = shape.at(field)
                required.update((*field, name) for name in here.required if here.step(name) == name)
    return required - mentioned


class Fitter:
    def __init__(self, schema: Schema, unscored: set[Field]) -> None:
        self._shape, self._unscored = Shape.of(schema), unscored
        self._validator = graph_validator(schema.compiled.root, _ABOUT_THE_WHOLE if unscored else ())

    def fit(self, value: Any) -> Any:
        """The value without what is not scored, and with "no value" spelt as the schema has it in each place."""
        if value is None and "null" not in self._shape.types:
            raise InvalidRequest("the expected value is empty")
        fitted = self._fit(value, self._shape, ())
        try:
            if self._unscored or not self._validator.is_valid(value):  # it may need its empty parts to fit
                validate(self._validator, fitted)
        except jsonschema_rs.ValidationError as error:
            raise InvalidRequest(self._misfit(error)) from None
        except ValueError as error:  # half of a surrogate pair
            raise InvalidRequest(f"the expected value cannot be checked: {error}") from None
        return fitted

    def _misfit(self, error: jsonschema_rs.ValidationError) -> str:
        cause, shape = cause_of(error), self._shape
        if error.kind.name == "anyOf":
            cause = f"{brief(error.instance)} is none of what is allowed there"
        for key in error.instance_path:
            shape = shape.child(shape.step(key))
        advice = "".join(f": write it like {like}" for name, like in _FORMS.items() if name in shape.formats)
        return f"{name_of(tuple(error.instance_path))} does not fit the schema: {cause:.300}{advice}"

    def _fit(self, value: Any, shape: Shape, field: Field) -> Any:
        if is_empty(value) and not (value and isinstance(value, list)):
            blanks: dict[str, Any] = {"null": None, "string": "", "array": [], "object": {}}
            if not (kinds := [kind for kind in blanks if kind in shape.types]):
                raise InvalidRequest(f"{name_of(field)} has no value, but the schema requires one")
            value = blanks[kinds[0]]
        if isinstance(value, Decimal) and not (value.is_finite() and abs(value.adjusted()) <= _MAX_EXPONENT):
            raise InvalidRequest(f"{name_of(field)} is {value}, which is no number that a reply can hold")
        if isinstance(value, dict):
            return self._fit_object(value, shape, field)
        if isinstance(value, list):
            steps = map(shape.step, range(len(value)))
            return [self._fit(item, shape.child(s), (*field, s)) for s, item in zip(steps, value, strict=True)]
        return value

    def _fit_object(self, value: dict[str, Any], shape: Shape, field: Field) -> dict[str, Any]:
        fitted: dict[str, Any] = {}
        for key in dict.fromkeys([*value, *shape.required]):
            step, member = shape.step(key), value.get(key)
            if (*field, step) in self._unscored:
                continue
            if is_empty(member) and key not in shape.required:
                if key in shape.defaults and "null" in shape.child(step).types:  # left out, it would be the default
                    fitted[key] = None
            elif shape.closed and key not in shape.properties:
                listed = ", ".join(shape.properties)
                raise InvalidRequest(f"the schema has no field {name_of((*field, key)):.80}, only {listed:.200}")
            else:
                fitted[key] = self._fit(member, shape.child(step), (*field, step))
        return fitted
