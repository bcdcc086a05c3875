"""The grammar of tools' arguments, where a dialect spells them otherwise than JSON does."""

from rabbet._constraints.lark import quoted
from rabbet._dialects.dialect import Calls
from rabbet._dialects.grammar.bare import BareRules, as_bounded, too_early
from rabbet._dialects.grammar.rules import ANY, Rules
from rabbet._schemas.compiler.rules import Number, Option, Rule, Text, Words
from rabbet._schemas.llguidance import strings
from rabbet._schemas.llguidance.grammar import Form, JsonGrammar
from rabbet._schemas.separators import SEPARATED
from rabbet._schemas.shapes import Kind, Shape, kind_of

_BARE_KEY = r"""/[^\s<>"'=:,(){}\[\]\\]([^\n<>"'=:,(){}\[\]\\]{0,127})/"""
# Python keeps the backslash of an escape that it does not know.
_PYTHON_ESCAPE = r"\\[^xuUN0-9]"


class ArgumentRules(JsonGrammar):
    def __init__(self, rules: Rules, calls: Calls) -> None:
        super().__init__(rules)
        self._rules = rules
        self._syntax = syntax = calls.arguments
        self._bare = BareRules(rules, calls)
        # A bare string runs up to the markup that all values are followed by, so that is part of each value.
        self._end = syntax.string_end if syntax.bare_strings else ""

    def arguments(self, shape: Shape) -> str:
        syntax, literal = self._syntax, self._rules.literal
        after_value = self._bare.after_value if syntax.bare_strings else literal
        separator, closer = after_value(syntax.separator), after_value(syntax.closer)
        form = Form(literal(syntax.opener), literal(syntax.empty), separator, closer, bare_key, self._argument)
        ways = [
            way for each in shape.objects for way in self.object(each, shape, self._form() if syntax.is_json else form)
        ]
        self.finish()
        return self._rules.any_of(ways)

    def separated(self, rule: Rule, shape: Shape) -> list[str]:
        """In the other notations, a comma and a digit may begin the next key."""
        return super().separated(rule, shape) if self._syntax.is_json else []

    def _argument(self, rule: Rule, shape: Shape, droppable: bool) -> str:
        syntax, rules = self._syntax, self._rules
        options = rule.options
        # Free text spells every other value too, and the parser tells them apart.
        if syntax.bare_strings and "string" not in syntax.typed and Text() in options:
            options, droppable = [Text()], False
        ways = [way for option in options for way in self._assigned(option, shape)]
        if syntax.bare_strings and shape.takes_separators and any(isinstance(each, Number) for each in options):
            ways.append(self._assignment("number", rules.terminal(f"/{SEPARATED}/")))
        if droppable:
            ways.append(self._assignment("null", self._null()))
        return rules.any_of(ways)

    def _assigned(self, option: Option, shape: Shape) -> list[str]:
        if not (self._syntax.bare_strings and isinstance(option, Text | Words)):
            return [self._assignment(kind_of(option), way) for way in self.ways(option, shape)]
        return [way for each in (option, *shape.near_texts) for way in self._bare.assigned(each)]

    def _assignment(self, kind: Kind, value: str) -> str:
        return f"{self._rules.literal(self._syntax.assign_for(kind))} {value} {self._rules.literal(self._end)}"

    def _fenced(self, option: Text | Words) -> str:
        """A typed fence is text unless a mark follows, or the string has a greatest length."""
        rules, fence, text = self._rules, self._syntax.fence, strings.between_tags(option)
        after = " | ".join(dict.fromkeys(quoted(mark[0]) for mark in self._syntax.after_fence if mark))
        bounded = as_bounded(option)
        limit = too_early(bounded.least, quoted(fence)) if bounded else f"& ~({ANY} {quoted(fence)} ({after}) {ANY})"
        ways = [f"{rules.terminal(f'(({text}) {quoted(lead)}) {limit}')} {rest}" for lead, rest in rules.splits(fence)]
        typed = rules.terminal(f"(({text}) {quoted(fence)}) {limit}")
        return f"{rules.literal(fence)} {rules.any_of([*ways, rules.lazy(typed) if bounded else typed])}"

    def _mark(self, mark: str) -> str:
        if self._syntax.notation != "fenced":
            return super()._mark(mark)
        return quoted({",": self._syntax.comma, ":": self._syntax.colon}.get(mark, mark))

    def _key(self, option: Text | Words) -> str:
        if self._syntax.notation == "python":
            return "(" + " | ".join(f"({self._spelled(option, quote)})" for quote in strings.PYTHON) + ")"
        return bare_key(option) if self._syntax.notation == "fenced" else super()._key(option)

    def _string(self, option: Text | Words) -> str:
        rules, syntax = self._rules, self._syntax
        if syntax.notation == "fenced":
            return self._fenced(option)
        if syntax.notation == "python" and option == Text():
            texts = (f"/{q[-1]}(?:{strings.any_character(q)}|{_PYTHON_ESCAPE})*{q[-1]}/" for q in strings.PYTHON)
            return rules.terminal(" | ".join(texts))
        return rules.terminal(self._key(option))

    def _quoted(self, spelled: str) -> str:
        rules, fence = self._rules, self._rules.literal(self._syntax.fence)
        if self._syntax.notation == "fenced":
            return f"{fence} {rules.terminal(f'/{spelled}/')} {fence}"
        single = f""" | /'(?:{spelled})'/""" if self._syntax.notation == "python" else ""
        return rules.terminal(f'/"(?:{spelled})"/{single}')

    def _word(self, value: bool | None) -> str:
        """Templates that print values as Python does also say True and None."""
        return super()._word(value) + ("" if self._syntax.is_json else f"|{value}")


def bare_key(option: Text | Words) -> str:
    spelled = strings.terminal(option, "raw")
    return spelled if isinstance(option, Words) else _BARE_KEY if option == Text() else f"{spelled} & {_BARE_KEY}"
