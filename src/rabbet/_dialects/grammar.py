"""The grammar of a turn: reasoning and channels, and then text, calls or the schema's answer."""

import re
from dataclasses import dataclass

from rabbet._constraints.lark import quoted
from rabbet._dialects.argument_rules import ArgumentRules
from rabbet._dialects.description import Arguments, Calls
from rabbet._dialects.layout import Layout, Trigger
from rabbet._dialects.markup import NAME
from rabbet._dialects.rules import ANY, ANY_FENCE, SPACE, Rules
from rabbet._errors import InvalidRequest
from rabbet._messages import Tool
from rabbet._prompt import Special
from rabbet._schemas.arguments import arguments_of
from rabbet._vocabulary import Vocabulary

_JSON_START = re.compile(r'\[*(\]|$|["\d-]|\{(["}]|$)|true|false|null)')
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |.', re.DOTALL)


@dataclass(frozen=True)
class TurnGrammar:
    source: str
    relaxed: tuple[str, ...]  # keywords of tools that it does not enforce, each as "name: /path"


def turn_grammar(vocabulary: Vocabulary, layout: Layout) -> TurnGrammar:
    if layout.answers_in_json and (clash := next((c for c in layout.channels if _JSON_START.match(c.opener)), None)):
        raise InvalidRequest(f"the opener of channel {clash.name!r} could be the start of the JSON answer", "channels")
    turn = _Turn(Rules(vocabulary), layout)
    return TurnGrammar(turn.rules.grammar(turn.whole()), tuple(turn.relaxed))


class _Turn:
    def __init__(self, rules: Rules, layout: Layout) -> None:
        self.rules = rules
        self.relaxed: dict[str, None] = {}
        self._layout = layout
        self._dialect = layout.dialect
        self._triggers = () if layout.choice == "none" else layout.triggers
        self._arguments: dict[tuple[int, str], str] = {}
        self._syntaxes: list[tuple[Arguments, ArgumentRules]] = []
        self._calls: dict[int, str] = {}

    def whole(self) -> str:
        layout, reasoning, rules = self._layout, self._dialect.reasoning, self.rules
        body = self._wrapped() if self._dialect.texts else self._prose() if layout.has_prose else self._strict()
        # A pattern's own text may begin with spaces, so before that only line breaks are framing.
        framing = SPACE if layout.answers_in_json or not layout.answer else r"/\n{0,2}/"
        gap = "" if self._dialect.texts or layout.has_prose else framing
        thought = self._thought(f"{gap} {body}") if reasoning else ""
        if layout.start == "reasoning":
            return thought
        leads = self._dialect.lead or any(calls.opener[:1].isspace() for calls in self._dialect.calls if self._triggers)
        direct = f"{gap if leads and layout.start != 'text' else ''} {body}"
        if not reasoning or layout.start != "fresh":
            return direct
        opener, closer = self._dialect.marks
        space = "" if self._dialect.texts else SPACE
        return rules.any_of(
            [direct, f"{rules.until(opener, space)} {thought}", f"{rules.until(closer, space)} {gap} {body}"]
        )

    def _thought(self, then: str) -> str:
        """Free, down to the special tokens of calls: the model may quote one, or make it without closing the block."""
        rules, closer = self.rules, self._dialect.marks[1]
        quotable = sorted(self._specials(repr(self._dialect.calls)) - self._specials(closer))
        quotes = f"({ANY} <[{','.join(map(str, quotable))}]>)*" if quotable and self._triggers else ""
        unclosed = [f"{quotes} {self._last_prose()}"] if self._layout.has_prose else []
        return rules.any_of([f"{quotes} {rules.until(closer)} {then}", *unclosed])

    def _specials(self, markup: str) -> set[int]:
        return {piece.id for piece in self.rules.vocabulary.parse(markup) if isinstance(piece, Special)}

    def _prose(self) -> str:
        """Free text, in which a channel or a block of calls may open anywhere."""
        rules = self.rules
        openings = [(t, (rules.until_token if t.is_tag else rules.until)(t.markup)) for t in self._triggers]
        longer = self._layout.typed_triggers if self._triggers else ()
        openings += [(t, rules.until_typed(t.markup)) for t in longer if rules.splits(t.markup)]
        blocks = [(self._block(trigger, opening), self._repeats(trigger.calls)) for trigger, opening in openings]
        going_on = [*self._closed_channels(), *(block for block, repeats in blocks if repeats)]
        final = [self._last_prose(self._allowed_text()), *self._open_channels()]
        final += [block for block, repeats in blocks if not repeats]
        return f"{f'{rules.any_of(going_on)}*' if going_on else ''} {rules.any_of(final)}"

    def _strict(self) -> str:
        """Each channel at most once, in the order declared, and then calls or the answer."""
        return f"{self._leading_channels()} {self.rules.any_of([*self._answer(), *self._blocks()])}"

    def _wrapped(self) -> str:
        """For a family that wraps its text too, so that nothing stands between sections."""
        rules, layout, texts = self.rules, self._layout, self._dialect.texts
        blocks = self._blocks()
        if layout.has_prose:
            channels = f"{rules.any_of(closed)}*" if (closed := self._closed_channels()) else ""
            last = rules.any_of([self._last_prose(), *self._open_channels()])
            after, insides = rules.new_name(), []
            for text in texts:
                closing = [f"{rules.until(text.closer)} {after}"] if text.closer else []
                insides.append(f"{channels} {rules.any_of([last, *closing])}")
            sections = [f"{rules.literal(text.opener)} {inside}" for text, inside in zip(texts, insides, strict=True)]
            again = [f"{rules.literal(opener)} {self._thought(after)}" for opener in self._dialect.marks[:1] if opener]
            rules.define(after, [*sections, *again, *blocks, self._ending()])
            return insides[0] if layout.start == "text" else rules.any_of([*sections, *again, *blocks])
        no_text = [f"{rules.literal(texts[0].closer)} {block}" for block in blocks if texts[0].closer]
        inside = [f"{self._leading_channels()} {rules.any_of(ways)}" for ways in [[*self._answer(), *no_text]] if ways]
        if layout.start == "text":
            return rules.any_of(inside or blocks)
        opener = rules.any_of(rules.literal(text.opener) for text in texts if text.closer == texts[0].closer)
        return rules.any_of([*(f"{opener} {way}" for way in inside), *blocks])

    def _answer(self) -> list[str]:
        answer, fence = self._layout.answer, f"{ANY_FENCE}? " * self._layout.fenced
        return [fence + self.rules.any_of([answer])] if answer and self._layout.choice != "required" else []

    def _blocks(self) -> list[str]:
        """Calls, with no text among them."""
        if not self._triggers:
            return []
        block = self.rules.any_of(self._block(t, self._beside_answer(t.markup)) for t in self._triggers)
        calls = self._dialect.calls[0]
        if not (self._layout.parallel and calls.several):
            return [block]
        gap = "" if self._dialect.texts else SPACE
        return [f"({block} {gap}){'+' if calls.separator is None else ''} {self._ending()}"]

    def _block(self, trigger: Trigger, opening: str) -> str:
        rules, calls = self.rules, trigger.calls
        if trigger.tool:
            # One name may begin another.
            headers = ((tool, calls.opener + calls.header.replace(NAME, tool.name)) for tool in self._layout.tools)
            first = rules.any_of(
                self._call(calls, tool, header.removeprefix(trigger.markup))
                for tool, header in headers
                if header.startswith(trigger.markup)
            )
        else:
            first = f"{rules.literal(calls.opener.removeprefix(trigger.markup))} {self._any_call(calls)}"
        more = calls.separator is not None and self._repeats(calls)
        others = f"({rules.literal(calls.separator or '')} {self._any_call(calls)})*" if more else ""
        return f"{opening} {first} {others} {rules.literal(calls.closer)}"

    def _beside_answer(self, markup: str) -> str:
        """Markup that begins like JSON is cut into JSON's lexemes, or the lexer would never find the answer's."""
        lead, rest = self.rules.split(markup)
        if not (self._layout.answers_in_json and lead.startswith(("{", "["))):
            return self.rules.literal(markup)
        return " ".join([*map(quoted, _JSON_LEXEME.findall(lead)), rest])

    def _repeats(self, calls: Calls) -> bool:
        return self._layout.parallel and calls.several

    def _any_call(self, calls: Calls) -> str:
        if id(calls) not in self._calls:
            each = [self._call(calls, tool, calls.header.replace(NAME, tool.name)) for tool in self._layout.tools]
            self._calls[id(calls)] = self.rules.any_of(each)
        return self._calls[id(calls)]

    def _call(self, calls: Calls, tool: Tool, header: str) -> str:
        known = next((rules for syntax, rules in self._syntaxes if syntax == calls.arguments), None)
        if not known:
            self._syntaxes.append((calls.arguments, known := ArgumentRules(self.rules, calls.arguments)))
        if (key := (id(known), tool.name)) not in self._arguments:
            arguments = arguments_of(tool)
            self._arguments[key] = known.arguments(arguments.decoder.shape)
            self.relaxed |= dict.fromkeys(f"{tool.name}: {path or '/'}" for path in arguments.relaxed)
        return f"{self.rules.literal(header)} {self._arguments[key]} {self.rules.literal(calls.trailer)}"

    def _leading_channels(self) -> str:
        rules = self.rules
        return " ".join(
            f"({rules.literal(c.opener)} {rules.until(c.closer)} /\\n{{0,2}}/)?" for c in self._layout.channels
        )

    def _closed_channels(self) -> list[str]:
        until = self.rules.until
        return [f"{until(c.opener, self._allowed_text())} {until(c.closer)}" for c in self._layout.channels]

    def _open_channels(self) -> list[str]:
        return [f"{self.rules.until(c.opener, self._allowed_text())} {ANY}" for c in self._layout.channels]

    def _allowed_text(self) -> str:
        """With calls ruled out, so is their markup. Its special tokens are never part of text, but could be typed."""
        triggers = self._layout.triggers if self._layout.choice == "none" else ()
        banned = [quoted(trigger.markup) for trigger in triggers]
        return self.rules.terminal(f"{ANY} & ~({ANY} ({' | '.join(banned)}) {ANY})") if banned else ANY

    def _last_prose(self, text: str = ANY) -> str:
        marked = [self.rules.until_token(end, text) for end in self._dialect.ends if self.rules.splits(end)]
        return self.rules.any_of([text, *marked])

    def _ending(self) -> str:
        return self.rules.any_of(["", *map(self.rules.literal, self._dialect.ends)])
