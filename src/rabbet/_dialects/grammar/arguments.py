"""The grammar of a tool's arguments in a dialect's notation, built from the schema compiler's rules."""

from dataclasses import replace
from functools import partial

from rabbet._constraints.lark import quoted
from rabbet._dialects.dialect import Calls
from rabbet._dialects.grammar.bare import BareRules, as_bounded, too_early
from rabbet._dialects.grammar.rules import ANY, Rules
from rabbet._json.values import Kind
from rabbet._schemas.compiler.rules import Array, Constant, Number, Object, Option, Rule, Text, Words
from rabbet._schemas.llguidance import strings
from rabbet._schemas.llguidance.grammar import NUMBER, Form, JsonGrammar
from rabbet._schemas.llguidance.keys import cuts_at
from rabbet._schemas.separators import SEPARATED
from rabbet._schemas.shapes import Shape, kind_of

ITEM = "item"
TAG_NAME = r"[^<>\]]"  # a character of a closing tag's name, unless the schema names that key
_NO_SLASH = r"/[^\/]/"
_WORDS = {True: "/true|True/", False: "/false|False/", None: "/(null|None)?/"}
_BARE_KEY = r"""/[^\s<>"'=:,(){}\[\]\\]([^\n<>"'=:,(){}\[\]\\]{0,127})/"""
# Python keeps the backslash of an escape that it does not know.
_PYTHON_ESCAPE = r"\\[^xuUN0-9]"


class ArgumentRules(JsonGrammar):
    """Keys and values in a row, in JSON's, Python's or the fenced notation, or between tags."""

    def __init__(self, rules: Rules, calls: Calls) -> None:
        super().__init__(rules, whole_keys=calls.arguments.notation != "json")  # nested keys are cut only as JSON's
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
        form, cuts = self._form() if syntax.is_json else form, cuts_at(shape)
        ways = [way for each in shape.objects for way in self.object(each, shape, form, cuts)]
        self.finish()
        return self._rules.any_of(ways)

    def separated(self, rule: Rule, shape: Shape) -> list[str]:
        """In the other notations, a comma and a digit may begin the next key."""
        return super().separated(rule, shape) if self._syntax.is_json else []

    def _argument(self, rule: Rule, shape: Shape, droppable: bool) -> str:
        syntax, rules = self._syntax, self._rules
        options = rule.options
        # Free text covers every other value too, and the parser tells them apart.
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
        ways = rules.with_token(fence, text, limit)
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


class ElementRules(JsonGrammar):
    """Nested elements: `<key><item>1</item></key>`."""

    def __init__(self, rules: Rules, calls: Calls) -> None:
        super().__init__(rules)
        self._rules = rules
        self._syntax = calls.arguments

    def arguments(self, shape: Shape) -> str:
        rules, syntax = self._rules, self._syntax
        members = rules.any_of(way for option in shape.objects for way in self._members(option, shape))
        self.finish()
        return f"{members} {self._tag(quoted(syntax.closer.removeprefix(syntax.fence)))}"

    def _content(self, rule: Rule, shape: Shape, key: str | None) -> str:
        """From the end of an element's opening tag to that of its closing one. None is any key without a name."""
        # Free text covers every other scalar too, and the parser tells them apart.
        kept = (o for o in rule.options if Text() not in rule.options or isinstance(o, Text | Array | Object))
        return self._later((rule, shape, key), (way for option in kept for way in self._ways(option, shape, key)))

    def _ways(self, option: Option, shape: Shape, key: str | None) -> list[str]:
        match option:
            case Object():
                return [f"{way} {self._tag(_closing(key))}" for way in self._members(option, shape)]
            case Array():
                return [f"{way} {self._tag(_closing(key))}" for way in self._items(option, shape)]
            case Number():
                return [self._scalar(f"/{NUMBER}/", shape, key)]
            case Constant(value):
                return [self._scalar(_WORDS[value], shape, key)]
        texts = (option, *shape.near_texts)
        return [self._scalar(strings.between_tags(each), shape, key, as_bounded(each)) for each in texts]

    def _members(self, option: Object, shape: Shape) -> list[str]:
        # A closing tag repeats the key, which `Form` does not pass on. So a copy of its rule identifies each key.
        named = {key: replace(rule) for key, rule in option.named.items()}
        keys = {rule: key for key, rule in named.items()}

        def value(rule: Rule, member: Shape, droppable: bool) -> str:
            key = keys.get(rule)
            ways = [self._content(rule if key is None else option.named[key], member, key)] if rule.options else []
            if member.takes_separators and rule.has_number:
                ways.append(self._scalar(f"/{SEPARATED}/", member, key))
            ways += [self._scalar("/null|None/", member, key)] if droppable else []
            return f'">" {self._rules.any_of(ways)}'

        opener = self._tag('"<"')
        form = Form(opener, '""', opener, '""', partial(_element_key, beside_items=takes_items(shape)), value)
        option = replace(option, named=named, required=option.required - {*left_out(shape)})
        return self.object(option, shape, form, cuts={})

    def _items(self, option: Array, shape: Shape) -> list[str]:
        def item(index: int) -> str:
            content = self._content(option.item(index), shape.item(index), ITEM)
            return self._rules.any_of([f"""{self._tag('"<"')} {quoted(ITEM)} ">" {content}"""])

        most = option.longest if takes_items(shape) else 0
        if most is not None and most < option.least:
            return [self._rules.terminal("/a/ & /b/")]
        count = len(option.leading[:most])
        times = f"{{{max(0, option.least - count)},{'' if most is None else most - count}}}"
        rest = "" if most == count else item(count) + times
        for index in reversed(range(count)):
            rest = self._rules.any_of([f"{item(index)} {rest}", *([] if index < option.least else [""])])
        return [rest]

    def _scalar(self, text: str, shape: Shape, key: str | None, bounded: Text | None = None) -> str:
        """One lexeme with its closing tag. Typed, that is text unless a tag follows, or the text is `bounded`."""
        rules, fence = self._rules, self._syntax.fence
        any_closing = f"{quoted(fence)} ({_closing(key)} | {_closing(None)})"
        limit = (
            too_early(bounded.least, any_closing) if bounded else f"& ~({ANY} {any_closing} {quoted(fence[0])} {ANY})"
        )
        if shape.arrays or shape.objects:
            limit += f" & ~({quoted(fence + '<')} {_NO_SLASH} {ANY})"
        ways = [f"{way} {rules.terminal(_closing(key))}" for way in rules.with_token(fence, text, limit)]
        typed = rules.terminal(f"(({text}) {any_closing if bounded else f'{quoted(fence)} {_closing(key)}'}) {limit}")
        return rules.any_of([*ways, rules.lazy(typed) if bounded else typed])

    def _tag(self, tag: str) -> str:
        """With its fence, which is one lexeme with it if typed."""
        rules, fence = self._rules, self._syntax.fence
        tokens = (f"{quoted(lead)} {rest} {rules.terminal(tag)}" for lead, rest in rules.splits(fence))
        return rules.any_of([*tokens, rules.terminal(f"{quoted(fence)} {tag}")])


def _closing(key: str | None) -> str:
    return f'"</" /{TAG_NAME}+/ ">"' if key is None else quoted(f"</{key}>")


def _element_key(option: Text | Words, *, beside_items: bool) -> str:
    """A key without a name must look neither like a closing tag nor like an item."""
    if isinstance(option, Words):
        return bare_key(option)
    return f'{bare_key(option)} & ~("/" {ANY})' + (f" & ~{quoted(ITEM)}" if beside_items else "")


def takes_items(shape: Shape) -> bool:
    """Whether an element named `item` makes its parent an array."""
    return bool(shape.arrays) and ITEM not in shape.keys


def left_out(shape: Shape) -> list[str]:
    """The required keys that are null if they are not written. Templates write no element for a null."""
    if len(shape.objects) != 1 or shape.objects[0].least or shape.objects[0].most is not None:
        return []
    return [key for key in shape.required if "null" in shape.member(key).kinds]
