"""Finding strings in the user's text, and following one through it as it is written."""

import json
import random

import numpy as np
import pytest

from rabbet import Source
from rabbet._core.vocabulary import Special, Vocabulary
from rabbet._schemas.quotes import suffixes
from rabbet._schemas.quotes.cursor import Cursor
from rabbet._schemas.quotes.passages import Passages
from rabbet._schemas.quotes.suffixes import SuffixArray

SCRIPTS = 'ab A \n\t\xa0"\\/“é́ßﬁ…\u200b北京、한ไม้אב🪚👩‍🔧\x00'
MIXED = "Le “café”\r\nferme à 5\xa0h. 北京大学\n很大。🪚 a/b \\ ﬁn"


def cursor(*texts, marks=1):
    return Cursor.start(Passages(texts).folded, marks)


def spell(string, rng):
    """Each character in any of its JSON spellings."""

    def spellings(character):
        units = character.encode("utf-16-be").hex(" ", 2).split()
        escapes = ["".join(f"\\u{case(unit)}" for unit in units) for case in (str.lower, str.upper)]
        return [*escapes, json.dumps(character, ensure_ascii=False)[1:-1].replace("/", rng.choice(["/", "\\/"]))]

    return "".join(rng.choice(spellings(character)) for character in string).encode()


def vocabulary_of(*texts):
    pieces = [*(bytes([byte]) for byte in range(256)), *texts, Special(256 + len(texts), "a")]
    return Vocabulary(pieces, list, frozenset({len(pieces) - 1}))


def allowed(at, *texts):
    return [text for text, fits in zip(texts, at.mask(vocabulary_of(*texts))[256:], strict=False) if fits]


@pytest.mark.parametrize("alphabet", ["a", "ab", "a\x00🪚", SCRIPTS])
def test_the_index_finds_what_a_scan_finds(alphabet):
    rng = random.Random(alphabet)
    for size in (0, 1, 2, 3, 40, 300):
        index = SuffixArray(text := "".join(rng.choices(alphabet, k=size)))
        for string in ("".join(rng.choices(alphabet, k=rng.randint(1, 5))) for _ in range(30)):
            assert index.find_all(string).tolist() == [at for at in range(size) if text.startswith(string, at)]


def test_of_several_occurrences_whole_words_come_first_then_the_latest_message_then_reading_order():
    passages = Passages(["Ann of Lyon, and Bo of Lyon", "", "Anna, Bo"])
    assert passages.locate(
        {"/0": "Ann", "/1": "Lyon", "/2": "Lyon", "/3": "of", "/4": "Bo", "/5": "nn", "/6": "Paris"}
    ) == {
        "/0": Source(0, 0, 3),
        "/1": Source(0, 7, 11),
        "/2": Source(0, 23, 27),
        "/3": Source(0, 20, 22),  # none follows, so the nearest before
        "/4": Source(2, 6, 8),
        "/5": Source(2, 1, 3),
    }
    assert Passages(["北京大学，北京。"]).locate({"": "北京"}) == {"": Source(0, 0, 2)}


def test_no_passage_runs_from_one_message_into_the_next():
    assert not any(string in Passages(["ab", "cd"]) for string in ("bc", "b\nc", "d\n", "\n"))
    assert not any(cursor("ab", "cd").feed(written) for written in (b"bc", b"b c", b"b\\nc"))
    assert "" in Passages() and "a" not in Passages() and cursor().feed(b'"') and not cursor().feed(b"a")


def test_many_fields_in_a_long_text_are_looked_up_in_one_index(monkeypatch):
    built = []
    monkeypatch.setattr(
        suffixes, "_sort_suffixes", lambda codes, sort=suffixes._sort_suffixes: built.append(1) or sort(codes)
    )
    names = {f"/{number}": f"名{number:05} x" for number in range(5000)}
    passages = Passages([" ".join(names.values())])
    assert passages.locate({"": "名00002"}) == {"": Source(0, 18, 24)} and not built
    assert [source.start for source in passages.locate(names).values()] == list(range(0, 45000, 9)) and built == [1]


def test_every_passage_can_be_written_in_every_spelling():
    rng = random.Random(1)
    for _ in range(150):
        text = "".join(rng.choices(SCRIPTS, k=30))
        start, end = sorted(rng.choices(range(31), k=2))
        written = spell(text[start:end], rng)
        assert cursor("other", text).feed(written + b'", "more').marks == 0, (text, written)


def test_whatever_the_mask_lets_through_is_a_passage_or_a_copy_of_one():
    rng, vocabulary = random.Random(2), vocabulary_of()
    for _ in range(30):
        passages = Passages(["".join(rng.choices(SCRIPTS, k=20))])
        at, written = Cursor.start(passages.folded), b'"'
        while at.marks:
            written += (byte := bytes([rng.choice(np.flatnonzero(at.mask(vocabulary)))]))  # never a dead end
            at = at.feed(byte)
        string = json.loads(written)
        assert string in passages or passages.nearest(string) in passages
        assert passages.nearest(string) or not any(map(str.isalnum, string))


def test_the_mask_holds_the_tokens_that_can_be_fed():
    rng = random.Random(3)
    spelled = b' "'.join(spell(MIXED, rng) + MIXED.encode() for _ in range(3))
    vocabulary = vocabulary_of(
        *(spelled[at : at + rng.randint(1, 7)] for at in rng.choices(range(len(spelled)), k=400))
    )
    written = b' "' + spell(MIXED, rng) + b'"'
    for cut in range(0, len(written) + 1, 3):
        at = cursor(MIXED, marks=2).feed(written[:cut])
        assert at.mask(vocabulary).tolist() == [isinstance(p, bytes) and bool(at.feed(p)) for p in vocabulary.pieces]


def test_tokens_that_open_and_close_the_string_and_those_that_end_inside_a_character():
    text = "The saw 🪚 costs €5"
    assert allowed(cursor(text, marks=2), b' "The', b' "Then', b": ", b'""}', b'"x"') == [b' "The', b": ", b'""}']
    fitting = [b'", "x', b'w"}', b"w \xf0\x9f", b"w \\ud83e\\u", b"w \\uD8"]
    others = [b"y", b'x"', b"w \xf0\x90", b"w \\ud83d", b'w \\ud83e"', b"w \\ude9a", b"w\n", b"w \xe2\x82", b"w\\x"]
    assert allowed(cursor(text).feed(b"sa"), *fitting, *others) == fitting


@pytest.mark.parametrize(
    ("copy", "passage"),
    [
        ('"café" ferme à 5 h', "“café”\r\nferme à 5\xa0h"),
        ("le 'cafe\u0301'", "Le “café”"),
        ("北京大学很大", "北京大学\n很大"),
        ("北京大学 很大", "北京大学\n很大"),
        (" fin", "ﬁn"),
        ("ferme a 6", None),
    ],
)
def test_a_careless_copy_leads_to_the_passage(copy, passage):
    assert Passages([MIXED]).nearest(copy) == passage
    assert bool(cursor(MIXED).feed(json.dumps(copy)[1:].encode())) == bool(passage)


def test_the_nearest_passage_is_a_whole_word_with_the_same_letters():
    assert Passages(["US\nbank us\nbank bus\nbank"]).nearest("US bank") == "US\nbank"
    assert Passages(["us, because"]).nearest("US") == "us" and Passages(["Jose\u0301!"]).nearest("José") == "Jose\u0301"


def test_spaces_cannot_go_on_for_ever():
    assert cursor("a" + " " * 20 + "b").feed(b"a" + b" " * 20 + b"b") and not cursor("a b").feed(b"a" + b" " * 20)


def test_a_step_compares_few_suffixes_even_in_a_long_text_that_repeats_itself(monkeypatch):
    at, compared, original = cursor("ab" * 30_000), [], SuffixArray._next_characters

    def counting(*arguments):
        key = original(*arguments)
        return lambda start: compared.append(start) or key(start)

    monkeypatch.setattr(SuffixArray, "_next_characters", counting)
    at = at.feed(b"ab" * 500)
    assert len(compared) < 40 * 1000
    compared.clear()
    assert allowed(at, b"aba", b"b") == [b"aba"] and len(compared) < 40 * 256
