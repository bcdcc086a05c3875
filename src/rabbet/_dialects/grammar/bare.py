"""The grammar of strings that stand between tags, without quotes or escapes. `parser/bare.py` parses them.

Such a string may hold its own closing tag, which ends it only before one of the call's followers. That is known just
before the follower's last character, at the end of its head. By then the model may have begun one that the schema
rules out, and the lexer cannot go back. So any head may be followed by the right follower in full, and is dropped.
"""

from collections.abc import Iterator
from dataclasses import replace

from rabbet._constraints.lark import quoted
from rabbet._core.vocabulary import Special
from rabbet._dialects.dialect import Calls
from rabbet._dialects.grammar.rules import ANY, Rules
from rabbet._schemas.compiler.rules import Text, Words
from rabbet._schemas.llguidance import strings

MAX_BREAKS = 8  # between a closing tag and a follower's head
_BREAKS, _ANY_BREAKS = r"/\n{0,2}/", rf"/\n{{0,{MAX_BREAKS}}}/"
_SHARES = (2, 16)  # closing tags that a string with a greatest length may hold


class BareRules:
    def __init__(self, rules: Rules, calls: Calls) -> None:
        self._rules = rules
        self._syntax = calls.arguments
        self._end = calls.arguments.string_end
        self._heads = calls.heads
        self._unpadded = quoted(self._end.lstrip("\n"))  # models write an empty string as a single line break

    def after_value(self, mark: str) -> str:
        """The separator or the closer, from the end of a value's closing tag on."""
        rules, rest = self._rules, mark.removeprefix(self._end)
        if not self._heads:
            return rules.literal(rest) or '""'
        tag = rest.lstrip("\n")
        return rules.any_of([*rules.with_token(tag, _BREAKS), f"{self._head(tag[:-1], _BREAKS)} {quoted(tag[-1])}"])

    def assigned(self, option: Text | Words) -> list[str]:
        """From a key's end to that of the string's closing tag."""
        rules, assign = self._rules, self._syntax.assign_for("string")
        if tag := self._syntax.quoting_tag(rules.vocabulary):
            with_token, typed = rules.endings(assign)
            return [f"{with_token} {self._string(option, tag)}", f"{typed} {self._string(option, '')}"]
        return [f"{rules.literal(assign)} {self._string(option, '')}"]

    def _string(self, option: Text | Words, tag: str) -> str:
        """Once the text has quoted `tag`, a typed closing tag is quoted too."""
        rules = self._rules
        if isinstance(option, Words) or option.patterns or option.excluded:
            return self._single_lexeme(option, tag)
        if not self._heads:
            return rules.any_of(self._segment(option, tag))
        # A control token is never text, so nothing more of the string follows one.
        token = next((piece for piece in rules.vocabulary.parse(self._end) if isinstance(piece, Special)), None)
        final = 1 if token and token.control else 0
        heads = [self._head(head, _ANY_BREAKS) for head in self._heads]
        ways = []
        for first, others, times in self._divisions(option):
            start = self._segment(first, tag)
            if not times:
                ways += start
                continue
            more = self._segment(others, tag)
            between = f"{rules.any_of(more[final:])}{times}"
            last = rules.any_of([*more[:final], f"{rules.any_of(['', *more[final:]])} {rules.any_of(['', *heads])}"])
            ways += [*start[:final], f"{rules.any_of(start[final:])} {between} {last}"]
        return rules.any_of(ways)

    def _divisions(self, option: Text) -> Iterator[tuple[Text, Text, str]]:
        """The text up to the first closing tag, that between later ones, and how often that may come before the last.

        No count carries over from one lexeme to the next, so a greatest length is shared out evenly.
        """
        yield option, Text(), "*" if option.most is None else ""
        for count in _SHARES if option.most is not None else ():
            if (share := ((option.most or 0) - count * len(self._end)) // (count + 1)) >= max(option.least, 1):
                yield replace(option, most=share), Text(most=share), f"{{0,{count - 1}}}"

    def _segment(self, option: Text, tag: str) -> list[str]:
        """The ways to write text up to the next closing tag. The last is the one that types all of the tag."""
        rules, padding = self._rules, len(self._end) - len(self._end.lstrip("\n"))
        limit = too_early(option.least + padding, f"{self._unpadded} {self._before_head}") if option.least else ""
        typed = f"({self._text(option, tag)} {quoted(self._end)}) {limit or f'| {self._unpadded}'}"
        return [*rules.with_token(self._end, self._text(option, ""), limit), rules.lazy(rules.terminal(typed))]

    def _single_lexeme(self, option: Text | Words, tag: str) -> str:
        """A pattern must be one lexeme, which can look only one character past a closing tag and its line breaks."""
        breaks = _BREAKS if self._heads else ""
        after = f'{_ANY_BREAKS} "<"' if self._heads and isinstance(option, Text) else self._before_head
        limit = f"& ~({ANY} {self._unpadded} {after or '/(?s:.)/'} {ANY})"
        typed = self._rules.terminal(f"({self._text(option, tag)} {quoted(self._end)} {breaks}) {limit}")
        return self._rules.any_of([*self._rules.with_token(self._end, self._text(option, ""), limit), typed])

    def _text(self, option: Text | Words, without: str) -> str:
        parts = [strings.between_tags(option), *([f"~({ANY} {quoted(without)} {ANY})"] if without else [])]
        if wrapper := self._syntax.wrapper:
            opened = f"{quoted(wrapper.opener)} {ANY}"
            parts.append(f"(~({opened}) | {opened} {quoted(wrapper.closer)})")
        return f"({' & '.join(parts)})"

    @property
    def _before_head(self) -> str:
        """What makes a closing tag the string's end."""
        heads = " | ".join(map(quoted, self._heads))
        return f"{_ANY_BREAKS} ({heads})" if heads else ""

    def _head(self, head: str, breaks: str) -> str:
        return self._rules.lazy(self._rules.terminal(f"{breaks} {quoted(head)}"))


def as_bounded(option: Text | Words) -> Text | None:
    """The option, if it asks only for a length that has a limit. To exclude text from such a count is too slow."""
    if isinstance(option, Words) or option.patterns or option.excluded:
        return None
    return option if option.most is not None or option.least > 1 else None


def too_early(least: int, end: str) -> str:
    """Keeps a string from seeming to end before its least length, where its lexeme would run on."""
    return f"& ~(/(?s:.{{0,{least - 1}}})/ {end} {ANY})" if least else ""
