"""The grammar of a turn: reasoning and channels, and then text, calls or the schema's answer."""

import re
from dataclasses import dataclass
from functools import partial

from rabbet._constraints.lark import quoted
from rabbet._core.errors import InvalidRequest
from rabbet._core.messages import Tool
from rabbet._core.vocabulary import Special, Vocabulary
from rabbet._dialects.call_markup import opening_tokens
from rabbet._dialects.dialect import NAME, Calls
from rabbet._dialects.grammar.arguments import ArgumentRules, ElementRules
from rabbet._dialects.grammar.rules import ANY, ANY_FENCE, SPACE, Rules
from rabbet._dialects.layout import Layout, Trigger
from rabbet._schemas.arguments import arguments_of

_JSON_START = re.compile(r'\[*(\]|$|["\d-]|\{(["}]|$)|true|false|null)')
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |.', re.DOTALL)


@dataclass(frozen=True)
class TurnGrammar:
    source: str
    relaxed: tuple[str, ...]  # keywords of tools that it does not enforce, each as "name: /path"


def turn_grammar(vocabulary: Vocabulary, layout: Layout) -> TurnGrammar:
    if layout.answers_in_json and (clash := next((c for c in layout.channels if _JSON_START.match(c.opener)), None)):
        raise InvalidRequest(f"the opener of channel {clash.name!r} could be the start of the JSON answer", "channels")
    turn = _TurnRules(Rules(vocabulary), layout)
    return TurnGrammar(turn.rules.grammar(turn.start()), tuple(turn.relaxed))


class _TurnRules:
    def __init__(self, rules: Rules, layout: Layout) -> None:
        self.rules = rules
        self.relaxed: dict[str, None] = {}
        self._layout = layout
        self._dialect = layout.dialect
        self._triggers = layout.allowed_triggers
        self._arguments: dict[tuple[str, str], str] = {}
        self._syntaxes: dict[str, ArgumentRules | ElementRules] = {}
        self._calls: dict[int, str] = {}

    def start(self) -> str:
        layout, reasoning, rules = self._layout, self._dialect.reasoning, self.rules
        body = self._wrapped() if self._dialect.texts else self._prose() if layout.has_prose else self._strict()
        # A pattern's own text may begin with spaces, so before that only line breaks are framing.
        framing = SPACE if layout.answers_in_json or not layout.answer else r"/\n{0,2}/"
        gap = "" if self._dialect.texts or layout.has_prose else framing
        in_reasoning = self._reasoning(f"{gap} {body}") if reasoning else ""
        if layout.start == "reasoning":
            return in_reasoning
        leads = self._dialect.lead or any(calls.opener[:1].isspace() for calls in self._dialect.calls if self._triggers)
        lead = gap
        if gap and framing != SPACE and self._dialect.lead and not self._triggers:  # the parser drops only this
            lead = f"{quoted(self._dialect.lead)}?"
        direct = f"{lead if leads and layout.start != 'text' else ''} {body}"
        if not reasoning or layout.start != "fresh":
            return direct
        opener, closer = self._dialect.reasoning_marks
        # Sections may begin with the same typed token, which must then be the same lexeme in each.
        marked = rules.literal if self._dialect.texts else partial(rules.until, body=SPACE)
        return rules.any_of([direct, f"{marked(opener)} {in_reasoning}", f"{marked(closer)} {gap} {body}"])

    def _reasoning(self, then: str) -> str:
        """Any text, even the special tokens of calls: the model may quote one, or make it without closing the block."""
        rules, layout, closer = self.rules, self._layout, self._dialect.reasoning_marks[1]
        quotable = sorted(self._specials(repr(self._dialect.calls)) - self._specials(closer))
        quotes = f"({ANY} <[{','.join(map(str, quotable))}]>)*" if quotable and layout.triggers else ""
        unclosed = self._last_prose(self._without_calls()) if layout.bans_calls else f"{quotes} {self._last_prose()}"
        return rules.any_of([f"{quotes} {rules.until(closer)} {then}", *([unclosed] if layout.has_prose else [])])

    def _specials(self, markup: str) -> set[int]:
        return {piece.id for piece in self.rules.vocabulary.parse(markup) if isinstance(piece, Special)}

    def _prose(self) -> str:
        """Free text, in which a channel or a block of calls may open anywhere."""
        rules = self.rules
        openings = [(t, (rules.until_token if t.is_tag else rules.until)(t.markup)) for t in self._triggers]
        typed = (t for t in self._layout.typed_triggers if rules.splits(t.markup))
        openings += [(t, rules.until(t.markup, first_typed=True)) for t in typed]
        blocks = [(self._block(trigger, opening), self._repeats(trigger.calls)) for trigger, opening in openings]
        repeatable = [*self._closed_channels(), *(block for block, repeats in blocks if repeats)]
        final = [self._last_prose(), *self._open_channels()]
        if self._layout.bans_calls:  # a guard rolls these back, and so learns that the model wanted to call
            final += [f"{ANY} <[{token.id}]>" for token in opening_tokens(rules.vocabulary, self._layout)]
        final += [block for block, repeats in blocks if not repeats]
        return f"{f'{rules.any_of(repeatable)}*' if repeatable else ''} {rules.any_of(final)}"

    def _strict(self) -> str:
        """Each channel at most once, in the order declared, and then calls or the answer."""
        return f"{self._leading_channels()} {self.rules.any_of([*self._answer(), *self._blocks()])}"

    def _wrapped(self) -> str:
        """For a family that wraps its text too, so that nothing stands between sections."""
        rules, layout, texts = self.rules, self._layout, self._dialect.texts
        if layout.bans_calls:  # the other kinds of text announce a call
            texts = tuple(text for text in texts if text.closer == texts[0].closer)
        after = rules.new_name() if layout.has_prose else ""
        blocks = self._blocks(after)
        if layout.has_prose:
            channels = f"{rules.any_of(closed)}*" if (closed := self._closed_channels()) else ""
            last = rules.any_of([self._last_prose(), *self._open_channels()])
            first, insides = rules.new_name(), []
            for text in texts:
                closing = [f"{rules.until(text.closer)} {after}"] if text.closer else []
                insides.append(f"{channels} {rules.any_of([last, *closing])}")
            sections = [f"{rules.literal(text.opener)} {inside}" for text, inside in zip(texts, insides, strict=True)]
            # With calls ruled out, the one message that may follow the reasoning is the answer.
            openers = () if layout.bans_calls else self._dialect.reasoning_marks[:1]
            again = [f"{rules.literal(opener)} {self._reasoning(after)}" for opener in openers if opener]
            rules.define(first, [*sections, *again, *blocks])
            rules.define(after, [self._ending(), *([] if layout.bans_calls else [first])])
            return insides[0] if layout.start == "text" else first
        no_text = [f"{rules.literal(texts[0].closer)} {block}" for block in blocks if texts[0].closer]
        ways = [*self._answer(), *no_text]
        inside = [f"{self._leading_channels()} {rules.any_of(ways)}"] if ways else []
        if layout.start == "text":
            return rules.any_of(inside or blocks)
        opener = rules.any_of(rules.literal(text.opener) for text in texts if text.closer == texts[0].closer)
        return rules.any_of([*(f"{opener} {way}" for way in inside), *blocks])

    def _answer(self) -> list[str]:
        answer, fence = self._layout.answer, f"{ANY_FENCE}? " * self._layout.fenced
        return [fence + self.rules.any_of([answer])] if answer and self._layout.choice != "required" else []

    def _blocks(self, after: str = "") -> list[str]:
        """Calls, with no text among them. Where each is a message of its own, `after` is what else may follow one."""
        if not self._triggers:
            return []
        block = self.rules.any_of(self._block(t, self._beside_answer(t.markup)) for t in self._triggers)
        calls = self._dialect.calls[0]
        if not (self._layout.parallel and calls.several):
            return [block]
        if self._dialect.call_joiner:
            joiner, ending = self.rules.literal(self._dialect.call_joiner), self._ending()
            more = self.rules.any_of([f"{joiner} {after}", ending]) if after else f"({joiner} {block})* {ending}"
            return [f"{block} {more}"]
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
        syntax = repr((calls.arguments, calls.followers))  # calls that share this share their rules
        if syntax not in self._syntaxes:
            kind = ElementRules if calls.arguments.notation == "elements" else ArgumentRules
            self._syntaxes[syntax] = kind(self.rules, calls)
        if (key := (syntax, tool.name)) not in self._arguments:
            arguments = arguments_of(tool)
            self._arguments[key] = self._syntaxes[syntax].arguments(arguments.decoder.shape)
            self.relaxed |= dict.fromkeys(f"{tool.name}: {path or '/'}" for path in arguments.relaxed)
        return f"{self.rules.literal(header)} {self._arguments[key]} {self.rules.literal(calls.trailer)}"

    def _leading_channels(self) -> str:
        rules = self.rules
        return " ".join(
            f"({rules.literal(c.opener)} {rules.until(c.closer)} /\\n{{0,2}}/)?" for c in self._layout.channels
        )

    def _closed_channels(self) -> list[str]:
        until = self.rules.until
        return [f"{until(c.opener)} {until(c.closer)}" for c in self._layout.channels]

    def _open_channels(self) -> list[str]:
        return [f"{self.rules.until(c.opener)} {ANY}" for c in self._layout.channels]

    def _without_calls(self) -> str:
        """Reasoning that may end the turn although calls are ruled out. After one, it must close for an answer."""
        banned = " | ".join(quoted(trigger.markup) for trigger in self._layout.triggers)
        return self.rules.terminal(f"{ANY} & ~({ANY} ({banned}) {ANY})")

    def _last_prose(self, text: str = ANY) -> str:
        marked = [self.rules.until_token(end, text) for end in self._dialect.ends if self.rules.splits(end)]
        return self.rules.any_of([text, *marked])

    def _ending(self) -> str:
        return self.rules.any_of(["", *map(self.rules.literal, self._dialect.ends)])
