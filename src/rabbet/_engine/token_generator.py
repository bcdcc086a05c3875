"""Grows a sequence: builds its part of a pass, then samples from the logits and verifies what was drafted."""

from itertools import accumulate, chain

from rabbet._constraints.decoder import DeadEnd
from rabbet._engine.runtime import Costs, Feed, Logits
from rabbet._engine.sequence import Sequence
from rabbet._engine.speculative.proposer import Proposer, Run
from rabbet._engine.speculative.selection import take_runs
from rabbet._engine.throttle import charged


class TokenGenerator:
    def __init__(self, costs: Costs, proposers: list[Proposer]) -> None:
        self._costs = costs
        self._proposers = proposers

    def start(self, sequence: Sequence) -> None:
        """A reply may begin with forced tokens, which then join the prefill."""
        for proposer in self._proposers:
            proposer.reset(sequence)
        self._extend(sequence, None)

    def propose(self, sequence: Sequence, tokens: int, rows: int, rollback: int) -> list[Run]:
        """A draft from the first proposer that has one, within those limits and what can be rolled back."""
        if min(tokens := min(tokens, sequence.room - 1), rows) < 1:
            return []
        if forced := sequence.backlog:  # they wait for their logprobs
            return [Run([token], 1) for token in forced[: min(tokens, rows)]]
        for proposer in self._proposers if (tokens := min(tokens, rollback)) else ():
            with sequence.decoder.lookahead() as lookahead:
                draft = charged(sequence, proposer.propose(sequence, lookahead))
                if runs := take_runs(draft, tokens, rows, self._costs):
                    return runs if sequence.request.logprobs is None else _token_by_token(runs)[:rows]
        return []

    def feed(self, sequence: Sequence, size: int, draft: list[Run]) -> Feed:
        """So many pending tokens. If that is all, the draft follows, and logits are wanted after each part."""
        tokens, runs = sequence.next_chunk(size), [run.tokens for run in draft]
        if len(tokens) < sequence.num_pending:
            return Feed(*sequence.next_position, tokens)
        sequence.num_drafted = sum(map(len, runs))
        outputs = list(accumulate(map(len, runs), initial=len(tokens) - 1))
        return Feed(*sequence.next_position, [*tokens, *chain.from_iterable(runs)], outputs)

    def generate(self, sequence: Sequence, feed: Feed, rows: list[Logits]) -> None:
        """Extends the reply from the first row of logits. Only a draft has more, used while it proves right."""
        entry, ids = sequence.entry, sequence.tokens.ids
        start, end = entry.num_computed, entry.num_computed + len(feed.tokens)
        entry.advance(len(feed.tokens))
        if rows and not sequence.is_decoding:
            sequence.end_prefill()
        for index, logits in zip(feed.outputs, rows, strict=True):
            length, first = start + index + 1, len(sequence.appended)
            if sequence.finish_reason or length > entry.num_computed:
                break
            if length < len(ids):  # the token after this row was forced
                continue
            self._extend(sequence, logits)
            if entry.num_computed < length:  # it was rolled back
                break
            for at in range(length, min(len(ids), end)):
                if ids[at] != feed.tokens[at - start]:
                    break
                entry.num_computed += 1
            if entry.num_computed > length and first < len(sequence.appended):
                sequence.appended[first].drafted = not sequence.appended[first].forced

    def _extend(self, sequence: Sequence, logits: Logits | None) -> None:
        """Appends the token that follows from the logits, and all that are then forced."""
        try:
            if logits is not None:
                self._append_next(sequence, logits)
            self._append_forced(sequence)
        except DeadEnd as error:  # it finishes in the ordinary way, so that a retry finds the prompt in the cache
            sequence.dead_end, sequence.finish_reason = error.with_traceback(None), "stop"
            self._roll_back(sequence)

    def _append_next(self, sequence: Sequence, logits: Logits) -> None:
        forced = bool(sequence.backlog)  # and it has waited for its logprob
        expected = b"" if forced else self._sample(sequence, logits)
        if not self._roll_back(sequence) and sequence.backlog:
            self._append(sequence, logits, forced=forced, expected=expected)

    def _sample(self, sequence: Sequence, logits: Logits) -> bytes:
        """Samples under the mask until the decoder takes a token or goes back. Returns the text that it expected."""
        decoder, index, expected = sequence.decoder, len(sequence.appended), b""
        best = int(logits.argmax()) if sequence.request.guard_plan else None
        while len(decoder.tokens) == index and not decoder.finished and decoder.lowest >= index:
            expected, mask = decoder.likely_text(), decoder.mask(best)
            if (token := sequence.sampler.pick(logits, mask, decoder.tokens)) is None:
                decoder.backtrack()
            else:
                decoder.add(token, chosen=True, wanted=None if mask is None or best is None or mask[best] else best)
        return expected

    def _append(self, sequence: Sequence, logits: Logits | None, *, forced: bool, expected: bytes = b"") -> None:
        """Appends the decoder's next token, and emits what can no longer be rolled back."""
        sequence.append(logits, forced=forced)
        for proposer in self._proposers:
            proposer.observe(sequence, expected)
        sequence.emit(sequence.decoder.settled)

    def _append_forced(self, sequence: Sequence) -> None:
        """Ends the reply if it is over or out of room. Otherwise forced tokens go into the next pass together."""
        decoder, request = sequence.decoder, sequence.request
        while not sequence.finish_reason:
            if sequence.backlog:
                if request.logprobs is not None:  # then even a forced token needs its logits
                    return
                self._append(sequence, None, forced=True)
            elif decoder.finished:
                sequence.finish_reason = "stop" if decoder.closed is None else "length"
            elif not sequence.room:
                if request.window_head is not None and len(sequence.appended) < sequence.max_tokens:
                    return  # the scheduler slides the window
                sequence.finish_reason = None if decoder.complete() else "length"
            elif forced := self._forced_tokens(sequence):
                for token in forced:
                    if not decoder.add(token, chosen=False):
                        break
            else:
                return
            self._roll_back(sequence)

    def _forced_tokens(self, sequence: Sequence) -> list[int]:
        """Those of the output processor, if the grammar allows them, and otherwise the grammar's own."""
        tokens, matcher = sequence.request.output_processor.forced_tokens(), sequence.decoder.matcher
        if matcher and not (tokens and matcher.allows(tokens) == len(tokens)):
            tokens = sequence.decoder.forced()
        return tokens[: sequence.room]

    def _roll_back(self, sequence: Sequence) -> bool:
        if rolled_back := sequence.roll_back():
            for proposer in self._proposers:
                proposer.reset(sequence)
        return rolled_back


def _token_by_token(runs: list[Run]) -> list[Run]:
    """With logprobs every token needs its logits, and so is a run of its own."""
    return [Run([token], 1 if index else run.chance) for run in runs for index, token in enumerate(run.tokens)]
