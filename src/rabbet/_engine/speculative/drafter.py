"""Follows one reply, learns from what the model chooses, and drafts as far ahead as is likely to pay."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice

from rabbet._constraints.decoder import ConstrainedDecoder
from rabbet._constraints.lookahead import Lookahead
from rabbet._core.vocabulary import Vocabulary
from rabbet._engine.runtime import Costs
from rabbet._engine.speculative.guesses import HABIT_TOKENS, Guess, Place, guesses, habit_key, locate
from rabbet._engine.speculative.length import Run, best_length
from rabbet._engine.speculative.lessons import Lessons
from rabbet._engine.speculative.prediction import Alignment, Prediction
from rabbet._engine.speculative.sources import Sources

_FIELD = 16  # bytes of dictated text that tell fields apart
_VALUE = 96  # bytes of a value that are kept
_HINT_CHANCE = 0.9
_LONG_COPY = 8  # tokens
_EDIT = 32  # bytes
_WORDS = re.compile(rb"[\w -]*")


@dataclass(frozen=True)
class Offer:
    """The room for a draft in a batch."""

    tokens: int
    rows: int  # of logits
    batch: int  # tokens that are in it anyway
    sequences: int  # that share its cost


class Drafter:
    def __init__(
        self,
        vocabulary: Vocabulary,
        costs: Costs,
        sources: Sources,
        lessons: Lessons,
        cursor: int,
        prediction: Prediction | None,
    ) -> None:
        self._vocabulary = vocabulary
        self._costs = costs
        self._sources = sources
        self._shared = lessons
        self._own = Lessons()  # for free text, which may be a copy in one reply and not in the next
        self._place = Place(cursor)
        self._prediction, self._alignment = prediction, Alignment()
        self._due_token: tuple[bytes, int | None] = b"", None

    def propose(self, course: ConstrainedDecoder, hint: list[int], offer: Offer) -> list[list[int]]:
        """Runs of one guessed token and those that it would force. Logits are needed after each run."""
        runs, size, chance = list[Run](), 0, 1.0
        with course.scouting() as scout:
            for run in islice(self._runs(scout, hint), offer.rows):
                if (size := size + len(run.tokens)) > offer.tokens:
                    break
                runs.append(run)
                if (chance := chance * run.chance) < self._costs.token:  # what follows could hardly pay
                    break
        return [run.tokens for run in runs[: best_length(runs, self._costs, offer.batch, offer.sequences)]]

    def observe(self, token: int, due: bytes, *, chosen: bool) -> None:
        """Takes a token that has just joined the transcript. `due` is what the grammar dictated at that point."""
        place, piece = self._place, self._spelling(token)
        if self._prediction:
            if chosen:
                self._prediction.record(self._alignment, token)
            self._alignment = self._prediction.after(self._alignment, piece)
        if not chosen:
            due = place.due or piece
        if due and place.tokens:
            place = self.close_value(due)
        place = _expecting(place, due)
        lessons = self._lessons(place)
        if chosen:
            for guess in self._guesses(place):
                lessons.rates.record(guess.situations, guess.token == token)
            if place.field and place.tokens < HABIT_TOKENS and token not in self._vocabulary.ends:
                lessons.capabilities.add(habit_key(place), token)
        place = self._after(place, token)
        self._place = self._with_source(place) if place.tokens and place.source is None else place

    def close_value(self, due: bytes = b"") -> Place:
        """Learns how the value ended, and where it came from."""
        place, lessons = self._place, self._shared
        if not (place.field and place.tokens):
            return place
        if (last := self._spelling(place.last)).isalnum():  # it is one of a list, and the rest of it is due
            copied = place.value + _WORDS.findall(due)[0]
        else:
            lessons.endings.add(place.field, place.last)
            lessons.endings.add(place.field[-1:], place.last)
            copied = place.value[: max(0, place.size - len(last.lstrip(b".")))]
        if copied and (found := self._sources.anchor_of(copied, place.cursor)):
            lessons.anchors.put(place.field, found[0])
            return replace(place, reached=found[1])
        return place

    def restart(self, sources: Sources | None = None) -> None:
        """For when the transcript has been cut or replaced."""
        self._sources = sources or self._sources
        self._place = Place(min(self._place.cursor, self._sources.prompt_end), self._place.field)
        self._alignment = Alignment(None, 0, self._alignment.left)

    def _with_source(self, place: Place) -> Place:
        """An edit is mostly small, so a match just beyond it is as good as a long one."""
        left = place.broke_off
        if not (found := self._sources.follow(place.tokens, place.size, place.cursor if left is None else left)):
            return place
        resumes = left is not None and left < found[0] <= left + _EDIT
        return replace(place, source=found[0], matched=_LONG_COPY if resumes else found[1])

    def _runs(self, scout: Lookahead, hint: list[int]) -> Iterator[Run]:
        place, prediction, alignment = self._place, self._prediction, self._alignment
        while True:
            place = _expecting(place, scout.due())
            rates = self._lessons(place).rates
            rated = [(rates.chance(guess.prior, guess.situations), guess.token) for guess in self._guesses(place)]
            if prediction and (predicted := prediction.guess(alignment)):
                rated.append(predicted)
            ranked = sorted([*rated, *((_HINT_CHANCE, token) for token in hint[:1])], reverse=True)
            if not (best := next((each for each in ranked if scout.take(each[1])), None)) or scout.finished:
                return
            run = [best[1], *scout.take_forced()]
            if scout.finished:  # what ends a reply is never read
                return
            yield Run(run, best[0])
            place = self._after(place, run[0])
            for token in run[1:]:
                place = self._after(_expecting(place, place.due or self._spelling(token)), token)
            if prediction:
                alignment = reduce(prediction.after, map(self._spelling, run), alignment)
            hint = hint[len(run) :] if hint[: len(run)] == run else []

    def _guesses(self, place: Place) -> list[Guess]:
        if place.due != self._due_token[0]:
            text = place.due.partition(b"\xff")[0].decode(errors="ignore").encode()
            self._due_token = place.due, next(iter(self._vocabulary.encode(text) if text else ()), None)
        return guesses(place, self._sources, self._lessons(place), self._due_token[1])

    def _after(self, place: Place, token: int) -> Place:
        piece = self._spelling(token)
        if not (piece.startswith(place.due) or place.due.startswith(piece)):
            return replace(place, field=place.field.removesuffix(_field(place.due)) + _field(piece), due=b"")
        chosen, source = piece[len(place.due) :], place.source
        if not chosen:
            return replace(place, due=place.due[len(piece) :])
        if not place.tokens and (start := locate(place, self._sources, self._shared)):
            source = start[0]
        original = b"" if source is None else self._sources.text[source : source + len(chosen)]
        copies = original == chosen or (bool(place.field) and original == chosen.lower())
        onward = source + len(chosen) if source is not None and copies else None
        return Place(
            cursor=place.cursor if place.field or source is None else source,
            field=place.field,
            value=(place.value + chosen)[:_VALUE],
            size=place.size + len(chosen),
            tokens=place.tokens + 1,
            last=token,
            source=onward,
            matched=(place.matched + 1 if place.tokens else 2) if copies else 0,  # an anchor is as good as a token
            capitals=place.capitals + (original != chosen) if copies else 0,
            reached=onward if onward and onward <= self._sources.prompt_end else place.reached,
            broke_off=source if not copies and place.matched >= _LONG_COPY else place.broke_off,
        )

    def _lessons(self, place: Place) -> Lessons:
        return self._shared if place.field else self._own

    def _spelling(self, token: int) -> bytes:
        piece = self._vocabulary.pieces[token]
        return piece if isinstance(piece, bytes) else b"\xff"


def _expecting(place: Place, due: bytes) -> Place:
    """The place once `due` is known to be likely, which mostly begins with what was due before."""
    if due == place.due or not due:
        return place if due or not place.due else replace(place, due=b"")
    added = due.removeprefix(place.due)
    return Place(place.reached or place.cursor, _field(place.field + added), due)


def _field(text: bytes) -> bytes:
    """So that what is learned in one layout holds in another."""
    return b"".join(text.split())[-_FIELD:]
