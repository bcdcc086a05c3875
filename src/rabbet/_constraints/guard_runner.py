"""Runs guards on the JSON values in a reply's tokens: its answer, or the arguments of its calls."""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from rabbet._constraints.guard import Completer, Guard, Violation
from rabbet._constraints.matcher import Matchers, common_prefix_length
from rabbet._core.vocabulary import Piece

ANSWER = -1  # in place of a call's index
_IN_NUMBER = tuple(bytes([byte]) for byte in b"0123456789.-")
_END_OF_CALL = re.compile(rb"\s*[)<]|\Z")  # how the other notations end a call; a special token has no text


class ValueStart(NamedTuple):
    """A value begins."""

    guard: Guard
    call: int = ANSWER
    verbatim: bool = True  # its tokens spell the JSON itself, and not another notation


class ValueFinder(Protocol):
    """Finds where values begin in a reply. It is given every piece from the start."""

    def read(self, piece: Piece) -> list[ValueStart | bytes]:
        """The values that begin in the piece, and the JSON that it adds."""

    def likely_markup(self) -> list[int]: ...


@dataclass(frozen=True, kw_only=True)
class GuardPlan:
    """How one reply is guarded and completed."""

    matchers: Matchers
    new_finder: Callable[[], ValueFinder]
    opening: ValueStart | None = None  # of the answer, if that has begun or is likely to begin at once
    fence: bytes = b""  # that may come before it
    begun: bytes = b""  # the part of it that is in the prompt, which its guard has been fed
    completer: Completer | None = None
    limit: int = 0  # tokens within which the completer must end it
    overruled: dict[int, tuple[str, ...]] = field(default_factory=dict)  # paths by call; the runner updates it

    @property
    def has_called(self) -> bool:
        return any(call >= 0 for call in self.overruled)


@dataclass(frozen=True, slots=True)
class Value:
    opening: ValueStart
    start: int  # the token in which it begins
    base: int  # its offset among the bytes of all values


class Step(NamedTuple):
    """The state after a token."""

    value: Value | None = None
    guard: Guard | None = None
    size: int = 0  # the bytes of all values so far
    free: bool = False  # the token was the model's choice, and not just one way to spell or lay out what had to come
    expected: bool = False  # the schema suggested it
    refused: bytes = b""  # the rest of a refused token, if the text has matched its start

    @property
    def verbatim(self) -> Guard | None:
        return self.guard if self.value and self.value.opening.verbatim else None

    @property
    def translated(self) -> bool:
        """Whether a value is being written in another notation than JSON."""
        return bool(self.value and not self.value.opening.verbatim)


class GuardRunner:
    """Keeps a step for each token, and one before the first, so that it can roll back to any of them."""

    def __init__(self, plan: GuardPlan | None, tokens: list[int]) -> None:
        self.text = bytearray(plan.begun if plan else b"")
        self.steps = [Step()]
        if plan and plan.begun and plan.opening:
            self.steps = [Step(Value(plan.opening, 0, 0), plan.opening.guard, len(self.text))]
        self._plan = plan
        self._pieces = plan.matchers.vocabulary.pieces if plan else ()
        self._tokens = tokens  # shared with the decoder
        self._finder: ValueFinder | None = None
        self._found = 0  # tokens that the finder has read
        # While a token is being read:
        self._value: Value | None = None
        self._result: Guard | Violation | None = None

    def advance(self, *, free: bool, wanted: int | None, banned: bool, last: bool) -> Violation | None:
        """Takes the newest token. `wanted` is the one that the model preferred, if that was not allowed."""
        if not self._plan:
            return None
        before, piece = self.steps[-1], self._bytes_of(self._tokens[-1])
        if wanted is not None and (banned or not before.refused.strip()):
            refused = self._read_token(self._bytes_of(wanted), banned=banned)
        else:
            refused = self._read_token(before.refused or None, banned=False)
        value, result, guard = self._value, self._result, before.verbatim
        if last and self._guard:
            result = self._guard.end() or result
        expected = bool(guard and piece and guard.likely.startswith(piece))
        if isinstance(result, Violation):
            self.steps.append(Step(value, None, len(self.text), free, expected))
            return result
        if guard and not (last or (result and result.content > guard.content)):
            free = False
        self.steps.append(Step(value, result, len(self.text), free, expected, refused))
        self.report(len(self._tokens))
        if value and result and result.complete and value.opening.call != ANSWER:
            self.steps[-1] = Step(None, None, len(self.text), free, expected)
        return None

    def report(self, length: int) -> None:
        """Records in the plan the overruled paths of the value that is open after so many tokens."""
        (value, guard), latest = self.steps[length][:2], self.steps[-1].value
        if self._plan and (value := value or latest):
            self._plan.overruled[value.opening.call] = guard.overruled if guard else ()

    def truncate(self, length: int) -> None:
        del self.steps[length + 1 :], self.text[self.steps[length].size :]
        self._finder = self._finder if self._found <= length else None  # a finder cannot roll back

    def token_at(self, value: Value, offset: int) -> int:
        """The first token that may have a part in this byte of the value, which a parser may have held back."""
        size = value.base + offset
        index = bisect_left(self.steps, size, lo=value.start, key=lambda step: step.size)
        exact = index < len(self.steps) and self.steps[index].size == size
        index = max(value.start, index if exact else index - 1)
        while index < len(self._tokens) - 1 and self._is_dropped_whitespace(index):
            index += 1
        return index

    def likely_markup(self) -> list[int]:
        if not self._plan or self.steps[-1].verbatim:
            return []
        return self._finder_after(len(self._tokens)).likely_markup()

    def _is_dropped_whitespace(self, index: int) -> bool:
        before, after = self.steps[index : index + 2]
        outside = bool(before.guard and not before.guard.in_string)
        return outside and before.size == after.size and self._bytes_of(self._tokens[index]).isspace()

    def _read_token(self, refused: bytes | None, *, banned: bool) -> bytes:
        """Returns the rest of the refused text, if the token has matched only its start."""
        before, piece = self.steps[-1], self._pieces[self._tokens[-1]]
        self._value, self._result = before.value, before.guard
        if not before.verbatim:
            self._finder_after(len(self._tokens) - 1)
            self._found += 1
        if not before.value:
            match parts := self._find(piece):
                case [ValueStart() as opening, bytes() as text] if opening.call == ANSWER:
                    self._feed([opening])
                    piece = text
                case _:
                    self._feed(parts)
                    return b""
        if refused is None:
            self._read(piece)
            return b""
        return self._compare(piece, refused, banned=banned)

    def _compare(self, piece: Piece, refused: bytes, *, banned: bool) -> bytes:
        """Reads the piece, and tells the guard where it differs from the refused text, ignoring whitespace and case.

        A model that is given `15` for `150` may go on with `0`, so a piece that ends first decides nothing yet.
        """
        text, undecided = piece if isinstance(piece, bytes) else b"", bool(refused) and not banned
        written = self._bytes_of(self._tokens[-2]) if len(self._tokens) > 1 else b""
        while text and (guard := self._guard):
            shared = common_prefix_length(text.lower(), refused[: len(refused) - banned].lower())
            step, refused = shared, refused[shared:]
            in_number = written.endswith(_IN_NUMBER) or (written.endswith(b",") and text[:1].isdigit())
            if undecided and not (shared or guard.in_string or in_number):
                step = len(text) - len(text.lstrip())
                if refused[:1].isspace():
                    refused = refused.lstrip()
                    continue
            if not step:
                break
            written, text = text[:step], text[step:]
            self._read(written)
        undecided = undecided and isinstance(piece, bytes) and not (text and refused)
        if not undecided:
            self._note_refusal(refused, written[-1:])
        self._read(text if isinstance(piece, bytes) else piece)
        return refused if undecided else b""

    def _note_refusal(self, refused: bytes, previous: bytes) -> None:
        """`previous` is the last byte that was written."""
        if not (self._value and (guard := self._guard)):
            return
        if self._value.opening.verbatim:
            self._result = guard.note_refusal(refused, lagging=False)
            return
        closes = previous == b"<" or _END_OF_CALL.match(refused)
        up_to_date = previous.strip() and self.text.endswith(previous.replace(b"'", b'"'))
        self._result = guard.note_refusal(b"}" if closes else refused, lagging=not up_to_date)

    @property
    def _guard(self) -> Guard | None:
        return None if isinstance(self._result, Violation) else self._result

    def _read(self, piece: Piece) -> None:
        text = piece if isinstance(piece, bytes) else b""
        if self._value and self._value.opening.verbatim:
            self._feed([text])
        elif piece:
            self._feed(self._find(piece))
            # In another notation the JSON after a number may come only with the next key, so end the number now.
            digit, guard = bytes(self.text[-1:]), self._guard
            if guard and not guard.in_string and digit.isdigit() and not text.endswith(digit):
                self._feed([b" "])

    def _feed(self, parts: list[ValueStart | bytes]) -> None:
        for part in parts:
            if isinstance(part, ValueStart) and not isinstance(self._result, Violation):
                self._value, self._result = Value(part, len(self._tokens) - 1, len(self.text)), part.guard
            elif isinstance(part, bytes) and (guard := self._guard):
                self.text += part
                self._result = guard.feed(part)

    def _find(self, piece: Piece) -> list[ValueStart | bytes]:
        assert self._finder
        return self._finder.read(piece)

    def _finder_after(self, length: int) -> ValueFinder:
        """A finder need not read a verbatim value until that is over."""
        assert self._plan
        if not self._finder:
            self._finder, self._found = self._plan.new_finder(), 0
        for token in self._tokens[self._found : length]:
            self._finder.read(self._pieces[token])
        self._found = length
        return self._finder

    def _bytes_of(self, token: int) -> bytes:
        piece = self._pieces[token]
        return piece if isinstance(piece, bytes) else b""
