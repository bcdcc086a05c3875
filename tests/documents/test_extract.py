import json
import random
import re
from datetime import date
from decimal import Decimal
from itertools import pairwise
from typing import Literal

import pydantic
import pytest
from support.documents import LEDGER, PICTURE, ledger, lines, pdf, read_ledger, reading_model, xlsx

import rabbet
from rabbet._documents.document import Span
from rabbet._documents.merge import merge
from rabbet._documents.read import parse
from rabbet._documents.schemas import PartSchema, Rules


class Line(pydantic.BaseModel):
    item: rabbet.Quote
    price: Decimal


class Ledger(pydantic.BaseModel):
    owner: rabbet.Quote
    lines: list[Line]

    @pydantic.model_validator(mode="after")
    def adds_up(self, info):
        if info.context and sum(line.price for line in self.lines) != info.context:
            raise ValueError("the lines do not add up")
        return self


def extract(document, model=None, **options):
    document = rabbet.Document(document) if isinstance(document, str) else document
    return (model or reading_model()).chat().extract(document, **{"schema": LEDGER} | options)


def test_a_short_document_is_read_at_once_under_the_whole_schema():
    model = reading_model()
    result = extract(ledger(2), model, schema=Ledger, prompt="What did Ada buy?")
    [turn] = model.backend.turns
    assert turn.messages[-1].text == f"What did Ada buy?\n\n{ledger(2)}"
    assert (result.value.owner.start, result.sources["/owner"], len(result.parts)) == (7, Span(7, 10), 1)


@pytest.mark.parametrize("seed", range(40))
def test_no_record_is_lost_or_doubled_wherever_the_cuts_fall(seed):
    """With few kinds of record there are runs of true repeats, and with spaces alone the cuts fall inside records."""
    chance = random.Random(seed)
    kinds, prices, gaps = chance.choice([1, 2, 500]), chance.choice([1, 3, 900]), chance.choice([" ", "\n", " \n"])
    entries = (
        f"Bought kind{chance.randrange(kinds)},{chance.choice(gaps)}for {chance.randint(1, prices)}." for _ in range(60)
    )
    text = "".join(each + chance.choice(gaps) for each in entries) + "Owner: Ada."
    result = extract(text, part_size=chance.randint(400, 600))
    assert result.value == read_ledger(text)
    assert len(result.parts) > 2 and not result.conflicts
    starts = [result.sources[f"/lines/{at}/item"].start for at in range(60)]
    assert starts == [found.start() for found in re.finditer("kind", text)]


def test_parts_fit_the_context_and_offsets_and_pages_are_the_whole_documents():
    rows = ledger(120).split("\n")
    document = parse(pdf(*(lines("\n".join(rows[at : at + 40])) for at in range(0, 121, 40))))
    result = extract(document, model := reading_model(context=3000), schema=Ledger, validation_context=120 * 121 // 2)
    assert all(model.backend.count_tokens(turn) < 2000 for turn in model.backend.turns)
    assert all(first.start < second.start < first.end for first, second in pairwise(result.parts))
    assert all(document.text[line.item.start : line.item.end] == line.item for line in result.value.lines)
    assert [result.sources[f"/lines/{at}/item"].page for at in (0, 38, 39, 119)] == [1, 1, 2, 4]


def test_a_part_whose_reply_outgrows_the_context_is_halved():
    text = "Owner: Ada. " + "Bought a, for 1. " * 55
    result = extract(text, model := reading_model())
    assert len(result.value["lines"]) == 55
    assert len(model.backend.turns) > len(result.parts) > 1


def test_the_merged_value_must_pass_the_whole_schema_and_its_validators():
    with pytest.raises(rabbet.InvalidOutput, match=r"merged from \d+ parts .* do not add up") as caught:
        extract(ledger(100), schema=Ledger, validation_context=1)
    assert len(json.loads(caught.value.text)["lines"]) == 100
    with pytest.raises(rabbet.InvalidOutput, match="no part of the document states /owner"):
        extract(ledger(100).replace("Owner", "Buyer"))


def test_conflicts_are_reported_with_their_places():
    text = f"{ledger(100)}\nOwner: Bo."
    result = extract(text)
    assert result.value["owner"] == "Ada"
    assert result.conflicts == (
        rabbet.Conflict("/owner", ("Ada", "Bo"), (Span(7, 10), Span(len(text) - 3, len(text) - 1))),
    )


def test_a_part_that_fails_fails_the_document():
    with pytest.raises(rabbet.InvalidOutput, match=r"in the part from character \d"):
        extract(ledger(100), reading_model(lambda text: 5 if "thing70" in text else read_ledger(text)), max_retries=0)


def test_the_real_decoder_lets_a_part_state_nothing():
    class Letter(pydantic.BaseModel):
        sent: date
        kind: Literal["bill", "note"]
        copies: int = 1

    replies = ['{"sent": "2031-05-01", "kind": null, "copies": null}', '{"sent": null, "kind": "bill"}']
    result = extract("word " * 60, rabbet.testing.scripted(replies), schema=Letter, part_size=200)
    assert result.value == Letter(sent=date(2031, 5, 1), kind="bill")


def test_scans_go_to_a_vision_model_once_each():
    document = parse(pdf(lines(ledger(3)), *[PICTURE] * 12))
    extract(document, model := reading_model(images=True))
    counts = [len(turn.messages[-1].images) for turn in model.backend.turns]
    assert sum(counts) == 12 > max(counts)


def test_scans_are_named_to_a_model_that_cannot_see():
    document = parse(pdf(lines(ledger(3)), PICTURE))
    with pytest.raises(rabbet.Unsupported, match="page 2 is scanned"):
        extract(document)
    assert extract(document, skip_scans=True).skipped_pages == (2,)
    with pytest.raises(rabbet.InvalidRequest, match="only scans"):
        extract(parse(pdf(PICTURE)), skip_scans=True)


def test_each_part_of_a_sheet_has_the_names_of_its_columns():
    document = parse(xlsx(Sales=[["Sales in May"], ["item", "price"], *([f"thing{n}", n] for n in range(50))]))
    extract(document, model := reading_model(lambda text: []), schema=list[str], part_size=200)
    assert {turn.messages[-1].text.count("item | price") for turn in model.backend.turns} == {1}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friends: "list[Dog]" = pydantic.Field(min_length=2)


@pytest.mark.parametrize(
    ("schema", "accepted", "refused"),
    [
        (int, None, "a"),
        (Cat, {"kind": "cat", "lives": None}, {"kind": "cat", "lives": 10}),
        (Cat | Dog, {"kind": "dog", "friends": [{"kind": "dog", "friends": None}]}, {"kind": None, "lives": 1}),
        (tuple[int, int], None, [1]),
        ({"type": "array", "contains": {"const": 1}, "minItems": 3}, [], None),
        (
            {
                "$schema": "http://json-schema.org/draft-07/schema#",
                "$ref": "#/definitions/a",
                "definitions": {"a": LEDGER},
            },
            {"owner": None, "lines": []},
            {"owner": 1, "lines": []},
        ),
    ],
)
def test_a_part_may_lack_values_but_not_have_wrong_ones(schema, accepted, refused):
    part = PartSchema(rabbet.Schema(schema))
    for each in (part, part.standardized):
        assert each.accepts(json.dumps(accepted)) and not each.accepts(json.dumps(refused))


def merged(schema, text, first, second):
    """The overlap is what the text has in brackets."""
    parts = Span(0, text.index("]") - 1), Span(text.index("["), len(text) - 2)
    text = re.sub(r"[][]", "", text)
    return merge(rabbet.Document(text), zip(parts, (first, second), strict=True), Rules.of(rabbet.Schema(schema)))


class Pair(pydantic.BaseModel):
    name: str
    age: int


class Section(pydantic.BaseModel):
    title: str
    items: list[str]


def pairs(*given):
    return [{"name": name, "age": age} for name, age in given]


MERGES = {
    "a true repeat": (list[str], "Ada [Bo] Ada", ["Ada", "Bo"], ["Bo", "Ada"], ["Ada", "Bo", "Ada"]),
    "a repeat across the overlap": (list[str], "Ada [and] Ada", ["Ada"], ["Ada"], ["Ada", "Ada"]),
    "one that a part missed": (
        list[str],
        "Ada [Bo Cy] Di",
        ["Ada", "Cy"],
        ["Bo", "Cy", "Di"],
        ["Ada", "Bo", "Cy", "Di"],
    ),
    "one that is mentioned earlier": (list[str], "On Bo: [Bo] Cy", ["Bo"], ["Bo", "Cy"], ["Bo", "Cy"]),
    "a string that is cut": (list[str], "[Ada] Moreau", ["Ada"], ["Ada Moreau"], ["Ada Moreau"]),
    "another spelling": (list[str], "[ADA\nMOREAU] Bo", ["Ada Moreau"], ["Ada Moreau", "Bo"], ["Ada Moreau", "Bo"]),
    "what is not in the text": (list[str], "a [b] c", ["x", "y"], ["y", "z"], ["x", "y", "z"]),
    "unique items": ({"type": "array", "uniqueItems": True}, "Ada [and] Ada", ["Ada"], ["Ada"], ["Ada"]),
    "a tuple": (tuple[int, int], "1 [2] 3", [1, 2], None, [1, 2]),
    "a record of nulls": (list[Pair], "Ada 36 [] ", pairs(("Ada", 36)), pairs((None, None)), pairs(("Ada", 36))),
    "a record longer than the overlap": (
        *(list[Pair], "Ada [is now] 36", pairs(("Ada", None)), pairs((None, 36)), pairs(("Ada", 36))),
    ),
    "a list inside a record that goes on": (
        list[Section],
        "Fruit: fig [plum] pear Nuts: pecan",
        [{"title": "Fruit", "items": ["fig", "plum"]}],
        [{"title": None, "items": ["plum", "pear"]}, {"title": "Nuts", "items": ["pecan"]}],
        [{"title": "Fruit", "items": ["fig", "plum", "pear"]}, {"title": "Nuts", "items": ["pecan"]}],
    ),
}


@pytest.mark.parametrize("case", MERGES)
def test_merging(case):
    *given, expected = MERGES[case]
    result = merged(*given)
    assert (result.value, result.conflicts) == (expected, [])


def test_a_value_that_is_in_the_text_beats_one_that_was_made_up():
    result = merged(Pair, "Dear [reader,] Ada is 1,036.", *pairs(("Unknown", 5), ("Ada", 1036)))
    assert result.value == {"name": "Ada", "age": 1036}
    assert [conflict.values for conflict in result.conflicts] == [("Ada", "Unknown"), (1036, 5)]


def test_a_record_that_two_parts_read_differently_is_one_with_a_conflict():
    result = merged(list[Pair], "[Ada, 36 in 2031]", pairs(("Ada", 36)), pairs(("Ada", 2031)))
    assert (result.value, result.conflicts[0].path) == (pairs(("Ada", 36)), "/0/age")
