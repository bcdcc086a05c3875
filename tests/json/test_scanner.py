import json

import pytest

from rabbet._json.scanner import PersistentList, Scanner


class Recorder(Scanner):
    """Lists the keys and values with their offsets."""

    events = ()

    def _on_open(self, kind):
        return kind

    def _on_key(self, frame, key):
        self.events += (("key", key),)

    def _on_scalar_end(self, end):
        self.events += ((self.string() if self.lexeme == "string" else self.lexeme, self.start, end),)

    def _on_close(self, frame, offset):
        self.events += ((frame.context, frame.start, offset + 1),)


def events(*pieces):
    recorder = Recorder()
    for piece in pieces:
        recorder.scan(piece)
    return recorder.events


def test_keys_and_values_are_reported_wherever_the_text_is_cut():
    text = '{"é\\n": [-1.5e3\n, null], "\\u0061": "\\ud83e\\udd89}"} [1]'.encode()
    expected = (
        *(("key", "é\n"), ("number", 10, 16), ("literal", 19, 23), ("array", 9, 24)),
        *(("key", "a"), ("🦉}", 36, 51), ("object", 0, 52)),
    )
    assert {events(text[:at], text[at:]) for at in range(len(text))} == {expected}


@pytest.mark.parametrize("string", [r"\ud83e", r"\udd89 x", r"\ud83e\u0041", r"\ud83e\n", r"\ud83e\ud83e\udd89"])
def test_half_of_a_surrogate_pair_is_decoded_as_python_decodes_it(string):
    text = f'"{string}"'.encode()
    assert events(*(bytes([byte]) for byte in text)) == ((json.loads(text), 0, len(text)),)


def test_brackets_and_strings_count_in_broken_json():
    assert events(b'{oops [tr "]"] "\\q\\u"}')[-1] == ("object", 0, 22)


def test_a_copy_goes_its_own_way():
    first = Recorder()
    first.scan(b'{"a": 1, "')
    second = first.copy()
    first.scan(b'b"')
    second.scan(b'c"')
    assert [each.frame.keys.items() for each in (first, second)] == [["a", "b"], ["a", "c"]]


def test_an_old_version_of_a_list_does_not_see_later_items():
    old = PersistentList().plus("a")
    versions = [old, old.plus("b").plus("c"), old.plus("c")]
    assert [[item for item in "abc" if item in each] for each in versions] == [["a"], ["a", "b", "c"], ["a", "c"]]
