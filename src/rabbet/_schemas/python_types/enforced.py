"""The schema that is enforced. Where a keyword would say more or less than the type checks, there is an outline for
the grammar, and a private format by which a guard asks the type."""

import math
from collections.abc import Mapping
from decimal import Decimal
from itertools import product
from typing import Any

from rabbet._schemas.formats import pattern_validator
from rabbet._schemas.python_types.checks import kind_by_function, type_format
from rabbet._schemas.python_types.patterns import ANY, Outline, outline, outline_of
from rabbet._schemas.python_types.shown import Json, Shown, paths_of

_NO_OPTIONS = ("ref", "metadata", "serialization", "cls")
_SETTINGS = ("strict", "allow_inf_nan", "val_json_bytes", "url_preserve_empty_path")
_TEXT_SETTINGS = {f"str_{name}": name for name in ("min_length", "max_length", "strip_whitespace")}
_TEXT_SETTINGS |= {"regex_engine": "regex_engine"}
_LENGTHS = {"min_length": "minLength", "max_length": "maxLength"}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_FIELDS = ("model-field", "dataclass-field", "typed-dict-field")
_WRAPPERS = ("function-after", "function-before", "function-wrap", "nullable")
_MAX_PADDING = 16  # spaces that will be stripped: without a limit, a model at a string's greatest length writes on
_MAX_SPLIT_DIGITS = 20
_MAX_MIXTURES = 8
_TRUTHS = ("true", "false", "yes", "no", "on", "off", "t", "f", "y", "n", "1", "0")


class Enforced(Shown):
    _preprocessed = False  # whether a validator of the caller's gets the value first

    def generate_inner(self, schema: Any) -> Json:
        outer = self._preprocessed
        self._preprocessed = _preprocesses(schema) or (outer and schema["type"] not in _FIELDS)
        try:
            generated = super().generate_inner(schema)
        finally:
            self._preprocessed = outer
        if "$ref" in generated:
            return generated
        if kind := kind_by_function(schema):
            return {key: value for key, value in generated.items() if key != "format"} | self._checked({"type": kind})
        while schema["type"] in _WRAPPERS:
            schema = schema["schema"]
        return _wanting_digits(generated) if schema["type"] == "decimal" else generated

    def date_schema(self, schema: Any) -> Json:
        return {"type": "string", **self._checked(self._options(schema))}

    time_schema = datetime_schema = timedelta_schema = uuid_schema = url_schema = multi_host_url_schema = date_schema

    def decimal_schema(self, schema: Any) -> Json:
        # On a number the format asserts nothing. It marks the digits as wanted.
        number = {"type": "number", "format": type_format({"type": schema["type"]}), **_limits(schema)}
        return {"anyOf": [number, self._free_text(self._options(schema))]}

    fraction_schema = decimal_schema

    def complex_schema(self, schema: Any) -> Json:
        text = self._free_text(self._options(schema))
        return text if schema.get("strict", self.core_config.get("strict")) else {"anyOf": [{"type": "number"}, text]}

    def json_schema(self, schema: Any) -> Json:
        return self._free_text({"type": "json"})

    def bytes_schema(self, schema: Any) -> Json:
        options = self._options(schema)
        if self.core_config.get("val_json_bytes", "utf8") != "utf8":
            return self._free_text(options)
        # A character is one to four bytes.
        least = {"minLength": math.ceil(schema["min_length"] / 4)} if "min_length" in schema else {}
        lengths = least | ({"maxLength": schema["max_length"]} if "max_length" in schema else {})
        return self._free_text(options) | lengths if lengths else {"type": "string"}

    def str_schema(self, schema: Any) -> Json:
        options = {name: self.core_config[key] for key, name in _TEXT_SETTINGS.items() if key in self.core_config}
        options |= {key: value for key, value in schema.items() if key not in _NO_OPTIONS}
        lengths = {keyword: options[name] for name, keyword in _LENGTHS.items() if name in options}
        outlines, padding = [], ""
        if options.get("strip_whitespace"):
            padding = outline(rf"\s{{0,{_MAX_PADDING}}}", python=False).pattern
            outlines, lengths = _stripped_lengths(options, padding), {}
        if "pattern" in options:
            found = outline(options["pattern"], python=options.get("regex_engine") == "python-re", padding=padding)
            outlines.append(Outline(found.pattern, found.exact and not padding))
        usable = [{"pattern": each.pattern} for each in outlines if _is_usable(each.pattern)]
        exact = len(usable) == len(outlines) and all(each.exact for each in outlines)
        patterns = {"allOf": usable} if len(usable) > 1 else dict(*usable)
        return {"type": "string", **lengths, **patterns, **({} if exact else {"format": type_format(options)})}

    def set_schema(self, schema: Any) -> Json:
        """The type drops a repeated item, where a guard would have another made up. Only a count needs them unique."""
        generated = super().set_schema(schema)
        if "maxItems" not in generated and generated.get("minItems", 0) < 2:
            del generated["uniqueItems"]
        return generated

    frozenset_schema = set_schema

    def tagged_union_schema(self, schema: Any) -> Json:
        """The tag picks the branch, so a value may well fit several."""
        branches = super(Shown, self).tagged_union_schema(schema)["oneOf"]
        if callable(schema["discriminator"]):
            return {"anyOf": branches}
        tagged = _required_by_any_name([[str(path[0]) for path in paths_of(schema["discriminator"])]])
        return {"anyOf": [{"allOf": [branch, tagged]} for branch in branches]}

    def _with_aliases(self, generated: Json, fields: Mapping[str, Any]) -> Json:
        properties = super()._with_aliases(generated, fields)["properties"]
        others: Json = {}
        needed = []
        for _, paths in self._aliased(fields):
            names = list(dict.fromkeys(str(path[0]) for path in paths if len(path) == 1))
            listed = [name for name in names if name in properties]
            if len(names) > 1 and len(listed) == 1:
                others |= dict.fromkeys(names, properties[listed[0]])
                if listed[0] in generated.get("required", ()):
                    generated["required"].remove(listed[0])
                    needed.append(names)
        properties |= others
        return generated | (_required_by_any_name(needed) if needed else {})

    def _with_keys(self, generated: Json, schema: Any) -> Json:
        keys, values = (self.generate_inner(schema[p]) if p in schema else {} for p in ("keys_schema", "values_schema"))
        counts = {key: value for key, value in generated.items() if key in ("minProperties", "maxProperties")}
        names = {"propertyNames": self._as_key(keys)} if keys not in ({}, {"type": "string"}) else {}
        return {"type": "object", "additionalProperties": values, **names, **counts}

    def _scalar_key(self, keys: Json) -> Json:
        if keys["type"] == "boolean":
            return {"enum": list(dict.fromkeys(case(w) for w in _TRUTHS for case in (str, str.title, str.upper)))}
        if "format" in keys:  # a decimal's, whose other branch is for strings
            return keys
        limits = {name: keys[word] for name, word in (*_BOUNDS.items(), ("multiple_of", "multipleOf")) if word in keys}
        return self._checked({"type": "int" if keys["type"] == "integer" else "float", **limits})

    def _options(self, schema: Mapping[str, Any]) -> Json:
        config = {key: self.core_config[key] for key in _SETTINGS if key in self.core_config}
        return {key: value for key, value in schema.items() if key not in _NO_OPTIONS} | (
            {"config": config} if config else {}
        )

    def _checked(self, options: Json) -> Json:
        pattern, exact = outline_of(options)
        return ({"pattern": pattern} if pattern else {}) | ({} if exact else {"format": type_format(options)})

    def _free_text(self, options: Json) -> Json:
        """For a type that is shown as any string. Behind a validator, there is no telling which of them it takes."""
        return {"type": "string", **({} if self._preprocessed else self._checked(options))}


def _wanting_digits(generated: Json) -> Json:
    """Marks a decimal's numbers also where `WithJsonSchema` or a validator's input type has described them."""
    kinds = generated.get("type")
    if kinds == "number":
        return generated | {"format": type_format({"type": "decimal"})}
    if isinstance(kinds, list) and "number" in kinds and "anyOf" not in generated:
        rest = {key: value for key, value in generated.items() if key != "type"}
        generated = rest | {"anyOf": [{"type": kind} for kind in kinds]}
    unions = (word for word in ("anyOf", "oneOf") if word in generated)
    return generated | {word: [*map(_wanting_digits, generated[word])] for word in unions}


def _preprocesses(schema: Any) -> bool:
    if schema["type"] not in ("function-before", "function-wrap"):
        return False
    return not str(getattr(schema["function"]["function"], "__module__", "")).startswith("pydantic.")


def _required_by_any_name(fields: list[list[str]]) -> Json:
    """Each mixture of names repeats the object's grammar, so many fields have to go by one style of name."""
    if math.prod(map(len, fields)) <= _MAX_MIXTURES:
        ways = list(product(*fields))
    else:
        ranks = range(max(map(len, fields)))
        ways = [tuple(names[min(rank, len(names) - 1)] for names in fields) for rank in ranks]
    options = [{"required": list(way)} for way in dict.fromkeys(ways)]
    return {"anyOf": options} if len(options) > 1 else options[0]


def _is_usable(pattern: str) -> bool:
    try:
        return bool(pattern and pattern_validator(pattern))
    except ValueError:  # too large
        return False


def _stripped_lengths(options: Json, padding: str) -> list[Outline]:
    solid, least = outline(r"\S", python=False).pattern, options.get("min_length", 0)
    patterns = [f"{solid}{ANY}{{{least - 2},}}{solid}"] if least > 1 else [solid] * least
    patterns += [f"^{padding}{ANY}{{0,{options['max_length']}}}{padding}$"] if "max_length" in options else []
    return [Outline(pattern, exact=True) for pattern in patterns]


def _limits(schema: Mapping[str, Any]) -> Json:
    """What the type asks of a decimal or a fraction that is written as a number."""
    bounds = {word: _bound(schema[name], word) for name, word in _BOUNDS.items() if name in schema}
    parts: list[Json] = [{word: bound} for word, bound in bounds.items() if math.isfinite(bound)]
    if (step := schema.get("multiple_of")) and Decimal(repr(float(step))) == Decimal(str(step)):
        parts.append({"multipleOf": float(step)})
    digits, places = schema.get("max_digits"), schema.get("decimal_places")
    if digits is None:
        parts += [] if places is None else [_digits(None, places)]
    elif places is not None:
        parts.append(_digits(max(digits - places, 0), min(places, digits)))
    elif digits <= _MAX_SPLIT_DIGITS:
        parts.append({"anyOf": [_digits(digits - after, after) for after in range(digits + 1)]})
    else:
        parts.append(_digits(digits, digits))
    return {"allOf": parts} if parts else {}


def _digits(before: int | None, after: int) -> Json:
    step = {"multipleOf": fine} if (fine := float(f"1e-{after}")) else {}
    return step | ({} if before is None else {"exclusiveMinimum": -(10**before), "exclusiveMaximum": 10**before})


def _bound(bound: Any, word: str) -> float:
    """One that a float cannot spell is moved outwards."""
    if isinstance(bound, float) or not math.isfinite(bound):
        return float(bound)
    if bound == int(bound):
        return int(bound)
    near = float(bound)
    if Decimal(repr(near)) == bound:
        return near
    return math.nextafter(near, math.inf if word.lower().endswith("maximum") else -math.inf)
