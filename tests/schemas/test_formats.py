import json
import random
import re

import pytest

import rabbet
from rabbet._constraints.matcher import BYTES
from rabbet._schemas.formats import FORMAT_REGEXES, FORMATS, LOOSE_FORMATS, is_format
from rabbet._schemas.llguidance import strings

URIS = ["https://ann:pw@example.org:80/a/b%20c?x=1&y=/#top", "urn:isbn:123", "ftp://[::1]/", "x://[v1.a]", "a:"]
EXAMPLES = {  # some that are valid, and one that is not
    "date": (["2024-02-29", "2000-02-29", "1999-12-31", "2023-04-30", "0000-02-29"], "2023-02-29"),
    "time": (["08:30:00Z", "23:59:60Z", "12:00:01.25-03:30", "15:59:60-08:00"], "23:59:60+01:00"),
    "date-time": (
        ["2024-02-29T08:30:00Z", "1990-12-31t23:59:59.5+01:00", "0000-01-01T01:29:60+01:30"],
        "1900-02-29T08:30:00Z",
    ),
    "duration": (["P1Y2M3DT4H5M6S", "PT36H", "P2W", "P4D", "PT1M2S"], "P1YT"),
    "email": (["ann.lee+x@a.org", '"a b"@a.org', "a@[127.0.0.1]", "a@[ipv6:::1]", "Ann <a@b>"], "a..b@a.org"),
    "idn-email": (["zoë@bücher.example", '"\\é"@a', "Zoë <z@b>"], "zoë"),
    "hostname": (["example.org", "a-1.b", "xn--bcher-kva.example"], "xn--a.example"),
    "idn-hostname": (["bücher.example"], "-bücher.example"),
    "ipv4": (["192.168.0.255", "0.0.0.0"], "192.168.0.01"),
    "ipv6": (["::", "::1", "1:2:3:4:5:6:7:8", "fe80::a:1.2.3.4", "1:2:3:4:5:6:7::"], "1::2::3"),
    "uri": (URIS, "/relative"),
    "uri-reference": ([*URIS, "", "../a:b", "//host/a", "#x", "?q"], "a b"),
    "iri": ([*URIS, "https://bücher.example/é?ü#ö"], "é"),
    "iri-reference": ([*URIS, "é/ü", "#ö"], "\\é"),
    "uuid": (["123e4567-e89b-12d3-A456-426614174000"], "123e4567e89b12d3a456426614174000"),
    "uri-template": (["https://example.org/{term:1}/{+path,x*}{?a.b}", "é%20"], "{a:0}"),
    "json-pointer": (["", "/a~0b/~1/0", '/"\n'], "/a~2"),
    "relative-json-pointer": (["0", "10/a~1", "2#"], "01/a"),
    "regex": (["^[a-z]+(?=x)$"], "(["),
}


def test_every_format_has_examples():
    assert EXAMPLES.keys() == FORMATS == FORMAT_REGEXES.keys() | LOOSE_FORMATS


def mutations(name, count=400, strays="0129aZ:/.-+%@#?~[]{} é'_"):
    rng = random.Random(name)
    for _ in range(count):
        text = rng.choice(EXAMPLES[name][0])
        for _ in range(rng.randint(1, 2)):
            at = rng.randint(0, len(text))
            inserted = rng.choice(["", *text, *strays])
            text = text[:at] + inserted + text[at + rng.randint(0, 2) :]
        yield text


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_format_is_enforced_as_the_validator_sees_it(name):
    schema = rabbet.Schema({"type": "string", "format": name})
    valid, invalid = EXAMPLES[name]
    assert all(is_format(name, text) for text in valid) and not is_format(name, invalid)
    assert schema.compiled.guarded == (("/format",) if name in LOOSE_FORMATS else ())
    texts = [*valid, invalid, *mutations(name)]
    assert [
        text for text in texts if schema.accepts(json.dumps(text, ensure_ascii=False)) != is_format(name, text)
    ] == []


@pytest.mark.parametrize("name", FORMAT_REGEXES)
def test_a_regex_is_never_narrower_than_the_validator(name):
    strays = "".join(map(chr, range(128))) + "\x85\xa0é٣。\u200d\u2028\ufeff\ufffe\ue000😀\U000e0001"
    regex = re.compile(FORMAT_REGEXES[name])
    texts = [text for text in mutations(name, 5000, strays) if is_format(name, text) != bool(regex.fullmatch(text))]
    assert [text for text in texts if is_format(name, text) or name not in LOOSE_FORMATS] == []


def test_an_unknown_format_is_an_annotation():
    assert rabbet.Schema({"type": "string", "format": "shelf-code"}).accepts('"any thing"')


@pytest.mark.parametrize("name", FORMAT_REGEXES)
def test_unquoted_text_keeps_to_its_format(name):
    [text] = rabbet.Schema({"type": "string", "format": name}).compiled.decoder().shape.texts
    terminal = strings.terminal(text, "raw")

    def allows(text):
        matcher = BYTES.start(f"start: TEXT\nTEXT: {terminal}")
        return matcher.consume(text.encode()) and matcher.accepting

    valid, invalid = EXAMPLES[name]
    assert all(map(allows, valid))
    assert name in LOOSE_FORMATS or not allows(invalid)


@pytest.mark.parametrize("pattern", [r"\s", r"\S", ".", r"[\s]", r"[^\s]", r"[a\S]", r"[\s\S]", r"[.]", r"\."])
def test_classes_mean_what_they_do_in_ecma_regexes(pattern):
    value = rabbet.Schema({"type": "string", "pattern": f"^{pattern}$"})
    key = rabbet.Schema({"patternProperties": {f"^{pattern}$": {}}, "additionalProperties": False})
    for character in "a. \x85\ufeff\xa0\r\n\u2028":
        valid, text = value.compiled.validator.is_valid(character), json.dumps(character, ensure_ascii=False)
        assert key.accepts(f"{{{text}: 1}}") == valid
        assert value.accepts(text) == valid
