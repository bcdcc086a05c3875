"""A Python type is enforced as its own validator sees it."""

import dataclasses
import enum
import importlib.util
import ipaddress
import json
import random
import re
from collections import Counter
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, ConfigDict, Field, StringConstraints, TypeAdapter

import rabbet
from rabbet._chat.tools import Toolbox
from rabbet._schemas.formats import matches
from rabbet._schemas.python_types.patterns import outline
from rabbet.testing import scripted

ID = "123e4567-e89b-42d3-a456-426614174000"


def text(**constraints):
    return Annotated[str, StringConstraints(**constraints)]


def holder(kind, **config):
    return pydantic.create_model("Holder", __config__=ConfigDict(**config), a=(kind, ...))


def spelled(value):
    return json.dumps(value, ensure_ascii=False)


def takes(adapter, value):
    try:
        adapter.validate_json(spelled(value))
    except pydantic.ValidationError:
        return False
    return True


class Level(enum.IntEnum):
    LOW = 1


STRINGS = [  # a type, strings that it takes, and strings that it refuses
    (
        pydantic.HttpUrl,
        ["http://192.168.1.10/admin", "HTTPS://Bücher.example/a b?ü#|", "http://[::1]:80", "http://a:b@3m.com"],
        ["ftp://a.example", "http://a b", "http://a:99999", "a.example", "http://a.example/" + "a" * 2083],
    ),
    (pydantic.AnyUrl, ["mailto:ann@a.example", "urn:isbn:1", "s3://b/é f"], ["a.example/b", "http://"]),
    (pydantic.FileUrl, ["file:///a b", "file:/a"], ["http://a"]),
    (pydantic.PostgresDsn, ["postgresql+asyncpg://u:p@10.0.0.1:1,b:2/db"], ["mysql://a", "postgres://a:x"]),
    (ipaddress.IPv4Address, ["10.0.0.255"], ["10.0.0.256", "10.0.0.01"]),
    (ipaddress.IPv6Address, ["fe80::1%eth0", "::FFFF:1.2.3.4"], ["1::2::3"]),
    (ipaddress.IPv4Network, ["10.0.0.0/8", "10.0.0.0/255.0.0.0", "10.0.0.1"], ["10.0.0.1/8", "10.0.0.0/33"]),
    (ipaddress.IPv6Interface, ["fe80::1/64"], ["fe80::1/129"]),
    (pydantic.IPvAnyAddress, ["::1", "1.2.3.4"], ["localhost"]),
    (pydantic.IPvAnyNetwork, ["fe80::/10", "1.2.3.0/24"], ["1.2.3.4/24"]),
    (UUID, [ID, ID.replace("-", "").upper(), f"{{{ID}}}", f"urn:uuid:{ID}"], [ID[:-1], ID.replace("-", "", 1)]),
    (pydantic.UUID4, [ID, ID.replace("-", "")], [ID.replace("-4", "-1"), ID.replace("-a", "-c")]),
    (date, ["2024-02-29", "2024-03-01T00:00:00Z"], ["2023-02-29", "0000-01-01", "2024-03-01T10:00"]),
    (Annotated[date, Field(gt=date(2020, 1, 1), strict=True)], ["2020-01-02"], ["2020-01-01", "2021-01-01T00:00"]),
    (pydantic.PastDate, ["1999-01-01"], ["2999-01-01"]),
    (time, ["14:30", "14:30:05,123456789z", "14:30+0100", "14:30\u221201:00"], ["24:00", "23:59:60", "14:30+01"]),
    (datetime, ["2031-05-01 14:30", "2031-05-01t14:30:00.5+0100", "2031-05-01"], ["2031-05-01T14", "1 May 2031"]),
    (pydantic.AwareDatetime, ["2031-05-01 14:30Z"], ["2031-05-01T14:30:00", "2031-05-01"]),
    (pydantic.NaiveDatetime, ["2031-05-01_14:30", "2031-05-01"], ["2031-05-01T14:30:00Z"]),
    (
        timedelta,
        ["P1Y2M3W4DT5H6M7.5S", "-PT1,5H", "2 days", "1 day, 9:00:00.5", "1d 10:00", "100:30", "1:02:03"],
        ["1h", "P", "P1.5DT1H", "P9999999999Y"],
    ),
    (Annotated[timedelta, Field(le=timedelta(hours=1))], ["PT60M"], ["PT61M"]),
    (Decimal, ["5500", "-0.10", "+.5", "5.", "1E-30", "1_000.5", "٥٥"], ["$5500", "5,500", "", "NaN", "1e" + "9" * 30]),
    (Annotated[Decimal, Field(allow_inf_nan=True)], ["-Infinity", "1.5"], ["infinite"]),
    (Annotated[Decimal, Field(max_digits=4, decimal_places=2, gt=0)], ["19.990", "1e1"], ["1.999", "100", "0"]),
    (Fraction, ["-1/3", "0.25", "1e3"], ["1/0", "half"]),
    (complex, ["1+2j", "(1e3-J)", "-2.5", "j"], ["1+", "i", ""]),
    (Path, ["a b/é\\c"], []),
    (Annotated[bytes, Field(min_length=2, max_length=3)], ["é", "abc"], ["a", "éé"]),
    (pydantic.Base64Str, ["w6k="], ["w6k", "/w=="]),
    (re.Pattern, ["(?P<a>x)(?P=a)", r"[\w-]\Z"], ["([", r"\p{L}"]),
    (ZoneInfo, ["America/Port-au-Prince", "Etc/GMT+1"], ["Mars/Olympus", "Europe"]),
    (pydantic.ByteSize, ["1.5 GiB"], ["3 parsecs"]),
    (pydantic.Json, ['{"a": [1]}'], ["{a}"]),
    (text(pattern=r"^[\w ]+$"), ["Jürgen Müller", "李 雷", "नमस्ते"], ["a-b", "a€"]),
    (text(pattern=r"^\d{2}\s\S.$"), ["١٢\x85é\r", "12 ab"], ["1é ab", "12\ufeffab", "12 a\n"]),
    (text(pattern=r"\bé\b"), ["a é b"], ["aéb"]),
    (text(pattern=r"(?i)^straße\z"), ["STRAẞE"], ["strasse"]),
    (text(pattern=r"^[\p{Greek}&&\p{Lu}][[:digit:]]\x{e9}$"), ["Ω1é"], ["ω1é", "Ω١é"]),
    (text(pattern=re.compile(r"^ [a-c]+ \. # letters", re.I | re.X)), ["AbC.d"], ["d."]),
    (text(pattern=re.compile(r"^(?=.*\d)(?P<a>\w)(?P=a).{,2}$")), ["éé1", "11\n"], ["éa1", "ééa"]),
    (text(pattern=re.compile(r"^\w\W$", re.ASCII)), ["aé"], ["éé"]),
    (text(strip_whitespace=True, pattern="^[a-z]+$", max_length=2), [" ab\n", "a"], [" abc", "a b"]),
    (text(strip_whitespace=True, min_length=2, max_length=3), ["  a b  ", "ab"], [" a ", "abcd"]),
]
if importlib.util.find_spec("email_validator"):
    STRINGS += [
        (pydantic.EmailStr, ["zoë+1@Bücher.de", "Ann Lee <ann@a.org>"], ["ann@localhost", "a..b@a.org", "a@[1.2.3.4]"]),
        (pydantic.NameEmail, ['"Lee, Ann" <ann@a.org>', "ann@a.org"], ["Ann"]),
    ]

VALUES = [
    *STRINGS,
    (dict[int, int], [{"-1": 1, "+02": 1, "1" * 30: 1}], [{"a": 1}, {"1.5": 1}]),
    (dict[pydantic.PositiveInt, int], [{"1": 1}], [{"0": 1}]),
    (dict[float, int], [{"1e3": 1, "0.5": 1}], [{"a": 1}]),
    (dict[Decimal, int], [{"0.10": 1}], [{"$1": 1}]),
    (dict[bool, int], [{"true": 1, "No": 1}], [{"maybe": 1}]),
    (dict[Level, int], [{"1": 1}], [{"2": 1}]),
    (dict[time, int], [{"14:30": 1}], [{"noon": 1}]),
    (dict[text(pattern=r"^\w+$"), int], [{"é": 1}], [{"a b": 1}]),
    (Counter[int], [{"1": 2}], [{"a": 2}]),
    (set[str], [["a", "a", "b"]], [[1]]),
    (Annotated[frozenset[int], Field(min_length=2)], [[1, 2]], [[1, 1]]),
    (complex, [1.5], [True]),
    (Annotated[Decimal, Field(max_digits=4, decimal_places=2, gt=0)], [19.99, 10], [1.999, 100, 0]),
    (Annotated[Decimal, Field(max_digits=3)], [1.25, 125, 12.5], [12.25, 1000]),
    (Annotated[Decimal, Field(multiple_of=Decimal("0.05"), le=Decimal("0.3"))], [0.15, 0.3], [0.16, 0.35]),
    (Annotated[Decimal, pydantic.BeforeValidator(lambda price: price.lstrip("$"))], ["$5500"], []),
    (holder(text(pattern=r"^(?!x)\w$"), regex_engine="python-re"), [{"a": "é"}], [{"a": "x"}]),
    (holder(str, str_strip_whitespace=True, str_max_length=1), [{"a": " a "}], [{"a": "ab"}]),
    (holder(datetime, strict=True), [{"a": "2031-05-01 14:30"}], [{"a": "2031-05-01"}]),
    (holder(bytes, val_json_bytes="hex"), [{"a": "00ff"}], [{"a": "0g"}]),
    (holder(int, alias_generator=str.upper), [{"A": 1}], [{"a": 1}]),
    (holder(int, alias_generator=str.upper, populate_by_name=True), [{"A": 1}, {"a": 1}], [{}]),
    (holder(Annotated[int, Field(validation_alias=AliasChoices("b", "c"))]), [{"b": 1}, {"c": 1}], [{"a": 1}]),
    (holder(Annotated[int, Field(validation_alias=AliasPath("b", 1))]), [{"b": [0, 1]}], [{"a": 1}, {"b": [1]}]),
]


@pytest.mark.parametrize(("kind", "taken", "refused"), VALUES, ids=[spelled(row[1][0])[:30] for row in VALUES])
def test_a_model_gets_what_the_type_takes_and_cannot_write_what_it_refuses(kind, taken, refused):
    schema, adapter = rabbet.Schema(kind), TypeAdapter(kind)
    model = scripted([spelled(value) for value in taken])
    for value in taken:
        reply = model.chat().send("?", schema=schema, max_retries=0, include_schema_in_prompt=False)
        assert (reply.text, reply.value) == (spelled(value), adapter.validate_json(spelled(value)))
    assert [value for value in refused if takes(adapter, value) or schema.accepts(spelled(value))] == []


def mutated(rng, seeds):
    string = rng.choice(seeds)
    for _ in range(rng.randint(1, 2)):
        at = rng.randint(0, len(string))
        string = string[:at] + rng.choice(["", *string, *"0169aZT:/.,-+_ é"]) + string[at + rng.randint(0, 2) :]
    return string


@pytest.mark.parametrize(("kind", "taken", "refused"), STRINGS, ids=[row[1][0][:30] for row in STRINGS])
def test_no_string_is_written_that_the_type_refuses(kind, taken, refused):
    schema, adapter, rng = rabbet.Schema(kind), TypeAdapter(kind), random.Random(0)
    strings = {mutated(rng, taken) for _ in range(150)}
    assert [string for string in strings if not takes(adapter, string) and schema.accepts(spelled(string))] == []


CLASSES = [r"\w", r"\W", r"\d", r"\D", r"\s", r"\S", "[a-c]", "[^a]", "[]a]", r"[\w-]", r"[^\d\s]"]
ATOMS = [*"abk1é.^$ ", *CLASSES, r"\.", r"\x41", r"\n", r"\b", r"\B", r"\A"]
DIALECTS = {
    "rust-regex": ([r"\z", r"\pL", "[[:upper:]]", "[a-z&&[^b]]", "(?i)", "(?-i)"], ["(?<n>", "(?-u:"], ["**"]),
    "python-re": ([r"\Z", r"\1", r"\101", "{", "(?#c)"], ["(?=", "(?!", "(?>", "(?a:"], ["{,2}", "*+"]),
}


def random_pattern(rng, engine, depth=0):
    atoms, groups, counts = DIALECTS[engine]
    parts = []
    for _ in range(rng.randint(1, 3)):
        part = rng.choice(ATOMS + atoms)
        if depth < 2 and rng.random() < 0.25:
            opener = rng.choice(["(", "(?:", "(?i:", "(?s:", "(?m:", "(?x:", *groups])
            part = f"{opener}{random_pattern(rng, engine, depth + 1)})"
        parts.append(part + rng.choice([*[""] * 8, "*", "+", "?", "+?", "{2}", "{1,2}", "|", *counts]))
    return "".join(parts)


@pytest.mark.parametrize("engine", DIALECTS)
def test_an_outline_matches_whatever_its_pattern_does(engine):
    rng, outlined = random.Random(0), Counter()
    for _ in range(150):
        pattern = rng.choice(["{}", "^{}$"]).format(random_pattern(rng, engine))
        try:
            adapter = TypeAdapter(text(pattern=pattern), config=ConfigDict(regex_engine=engine))
        except Exception:  # no regex
            continue
        found = outline(pattern, python=engine == "python-re")
        outlined[bool(found.pattern), found.exact] += 1
        for _ in range(60):
            string = "".join(rng.choices("aabAk\u212a1٣é€.]{- \n\r\x85", k=rng.randint(0, 3)))
            taken, matched = takes(adapter, string), matches(found.pattern, string)
            assert taken == matched if found.exact else taken <= matched, (pattern, found, string)
    assert outlined[True, True] > 20 and outlined[True, False] > 20


class Order(pydantic.BaseModel):
    when: datetime
    name: str = Field(pattern=r"^[\w ]+$")
    price: Decimal


def order(when: datetime, name: Annotated[str, Field(pattern=r"^[\w ]+$")], price: Decimal): ...


def test_the_model_is_shown_the_ordinary_schema():
    tool = Toolbox.of([order], None).tools[0]
    assert tool.parameters["properties"] == {
        "when": {"type": "string", "format": "date-time"},
        "name": {"type": "string", "pattern": r"^[\w ]+$"},
        "price": {"anyOf": [{"type": "number"}, {"type": "string", "format": "decimal"}]},
    }
    assert json.loads(rabbet.Schema(Order).compiled.instruction.split("\n")[1]) == tool.parameters | {"title": "Order"}
    arguments = '{"when": "2031-05-01 14:30", "name": "Jürgen", "price": "5500"}'
    enforced = rabbet.Schema(tool.enforced)
    assert enforced.accepts(arguments) and not enforced.accepts(arguments.replace("5500", "$5500"))


def test_a_json_schema_cannot_ask_for_a_type_s_check():
    name = Toolbox.of([order], None).tools[0].enforced["properties"]["name"]["format"]
    guessed = re.sub("[0-9a-f]{16}", "0" * 16, name)
    assert [rabbet.Schema({"format": each}).accepts('"€"') for each in (name, guessed)] == [False, True]


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        (Order, {"when": "soon", "name": "a", "price": 1}, '/when: "soon" does not have the form'),
        (Order, {"when": "2031-05-01", "name": "a€", "price": 1}, r"/name: String should match pattern '^[\w ]+$'"),
        (dict[pydantic.PositiveInt, int], {"0": 1}, "key '0' is refused: Input should be greater than 0"),
    ],
)
def test_a_refusal_is_explained_in_the_type_s_terms(kind, value, cause):
    with pytest.raises(rabbet.InvalidOutput, match=re.escape(cause)):
        rabbet.Schema(kind).parse(spelled(value))


def test_many_fields_go_by_their_aliases_or_by_their_names():
    config = ConfigDict(alias_generator=str.upper, populate_by_name=True)
    schema = rabbet.Schema(pydantic.create_model("Many", __config__=config, **dict.fromkeys("abcdefgh", (int, ...))))
    accepted = [schema.accepts(spelled(dict.fromkeys(keys, 1))) for keys in ("ABCDEFGH", "abcdefgh", "ABCDEFG")]
    assert accepted == [True, True, False] and schema.compiled.guarded == ()


def test_a_tag_picks_its_branch_under_any_of_its_names():
    config = ConfigDict(alias_generator=str.upper, populate_by_name=True)
    cat, owl = (pydantic.create_model(name, __config__=config, kind=(Literal[name], name)) for name in ("cat", "owl"))
    schema = rabbet.Schema(Annotated[cat | owl, Field(discriminator="kind")])
    assert [schema.accepts(each) for each in ('{"KIND": "owl"}', '{"kind": "owl"}', "{}")] == [True, True, False]


@pytest.mark.parametrize("kind", [pydantic.HttpUrl, Decimal, timedelta, datetime, ipaddress.IPv4Network, Order])
def test_a_type_can_be_closed(kind):
    reply = scripted(['["' + "x" * 200]).chat().send("?", schema=tuple[str, kind], max_tokens=99, close_on_length=True)
    assert reply.valid and reply.closed


@pytest.mark.parametrize("pattern", [None, r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"])  # that of Pydantic 2.12
def test_a_model_s_own_json_schema_works_as_a_dict(pattern):
    schema = holder(Decimal).model_json_schema()
    schema["properties"]["a"]["anyOf"][1] |= {"pattern": pattern} if pattern else {}
    assert scripted(['{"a": "19.99"}']).chat().send("?", schema=schema, max_retries=0).value == {"a": "19.99"}
    assert not pattern or not any(rabbet.Schema(schema).accepts(spelled({"a": each})) for each in ("$5500", "."))


@dataclasses.dataclass
class Measured:
    unit: Literal["m"]
    amount: float


@dataclasses.dataclass
class Priced:
    unit: Literal["EUR"]
    amount: Decimal | None


LONG = ["12345678901234567.89", "0.1000000000000000055511", "0.1", "19.90"]
INTEGER = {"type": "integer"}


@pytest.mark.parametrize("use_grammar", [True, False])
@pytest.mark.parametrize("quote", ["", '"'])
def test_a_decimal_holds_the_digits_that_were_written(quote, use_grammar):
    written = f"[{', '.join(quote + digits + quote for digits in LONG)}]"
    reply = scripted([written]).chat().send("?", schema=list[Decimal], use_grammar=use_grammar, max_retries=0)
    assert [str(each) for each in reply.value] == LONG


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (
            list[Measured | Priced],
            '[{"unit": "m", "amount": 1.10}, {"unit": "EUR", "amount": 1.10}]',
            [Measured("m", 1.1), Priced("EUR", Decimal("1.10"))],
        ),
        (dict[str, tuple[float, Decimal]], '{"a": [1.10, 1.10]}', {"a": (1.1, Decimal("1.10"))}),
        (list[str | Decimal], '[1.5, "1.5"]', [Decimal("1.5"), "1.5"]),
        (list[float | Decimal], f"[1.5, {LONG[0]}]", [1.5, Decimal(LONG[0])]),
        (Annotated[Decimal, pydantic.WithJsonSchema({"type": "number"})], LONG[0], Decimal(LONG[0])),
        (Annotated[Decimal, Field(strict=True, le=Decimal(LONG[0]), decimal_places=2)], LONG[0], Decimal(LONG[0])),
        (Annotated[Decimal, pydantic.WithJsonSchema({"type": ["number", "string"]})], LONG[0], Decimal(LONG[0])),
        (Annotated[Decimal, pydantic.BeforeValidator(str, float | str)], LONG[0], Decimal(LONG[0])),
        (Fraction, LONG[1], Fraction(LONG[1])),
        (list[pydantic.StrictInt], "[1e3, 3.0, 1e23, 12345678901234567.0]", [1000, 3, 10**23, 12345678901234567]),
        (list[int | None], f"[1e3, {'7' * 400}]", [1000, int("7" * 400)]),
        (list[int | float], "[3.0, 3]", [3.0, 3]),
        ({"items": INTEGER}, "[1e3, 3.0, 1e23]", [1000, 3, 10**23]),
        ({"prefixItems": [{"enum": [3]}, {"type": "number"}]}, "[3.0, 3.0, 3.0]", [3, 3.0, 3.0]),
        ({"type": "number", "allOf": [INTEGER]}, "3.0", 3),
        ({"patternProperties": {"^n": INTEGER}}, '{"n": 3.0, "x": 3.0}', {"n": 3, "x": 3.0}),
        ({"multipleOf": 0.01}, LONG[0], float(LONG[0])),
        ({"maximum": 1e23}, str(10**23), 10**23),
        ({"enum": [1e23]}, "1e23", 1e23),
    ],
)
def test_a_number_arrives_as_its_schema_says(schema, written, value):
    reply = scripted([written]).chat().send("?", schema=schema, use_grammar=False, max_retries=0)
    assert repr(reply.value) == repr(value)


@pytest.mark.parametrize(
    ("schema", "written"),
    [
        ({"multipleOf": 0.01}, "12345678901234567.891"),
        ({"maximum": 0.1}, LONG[1]),
        ({"minimum": 1e23}, str(10**23 - 1)),
        (int, "3.00000000000000000001"),
        (Annotated[Decimal, Field(le=Decimal(LONG[0]))], "12345678901234567.9"),
        (Decimal, "1e" + "9" * 30),
        (int, "1e999999999"),
    ],
)
def test_rounding_makes_no_number_valid(schema, written):
    with pytest.raises(rabbet.InvalidOutput):
        rabbet.Schema(schema).parse(written)


def test_a_function_gets_the_digits_that_were_written():
    paid = []

    def pay(amounts: list[Decimal]):
        paid.extend(map(str, amounts))

    call = f'<tool_call>\n{{"name": "pay", "arguments": {{"amounts": [{", ".join(LONG)}]}}}}\n</tool_call>'
    scripted([call, ""]).chat(tools=[pay]).send("?")
    assert paid == LONG
