"""The grammar of arguments that are nested elements, `<key><item>1</item></key>`. `element_reader` reads them."""

from dataclasses import replace
from functools import partial

from rabbet._constraints.lark import quoted
from rabbet._dialects.dialect import Arguments
from rabbet._dialects.elements import ITEM, TAG_NAME, left_out, takes_items
from rabbet._dialects.grammar.arguments import bare_key
from rabbet._dialects.grammar.bare import as_bounded, too_early
from rabbet._dialects.grammar.rules import ANY, Rules
from rabbet._schemas.compiler.rules import Array, Constant, Number, Object, Option, Rule, Text, Words
from rabbet._schemas.llguidance import strings
from rabbet._schemas.llguidance.grammar import NUMBER, Form, JsonGrammar
from rabbet._schemas.separators import SEPARATED
from rabbet._schemas.shapes import Shape

_NO_SLASH = r"/[^\/]/"
_WORDS = {True: "/true|True/", False: "/false|False/", None: "/(null|None)?/"}


class ElementRules(JsonGrammar):
    def __init__(self, rules: Rules, syntax: Arguments) -> None:
        super().__init__(rules)
        self._rules = rules
        self._syntax = syntax
        self._contents: dict[tuple[Rule, Shape, str | None], str] = {}
        self._waiting: list[tuple[Rule, Shape, str | None]] = []

    def arguments(self, shape: Shape) -> str:
        rules, syntax = self._rules, self._syntax
        members = rules.any_of(way for option in shape.objects for way in self._members(option, shape))
        while self._waiting:
            rule, inner, key = place = self._waiting.pop()
            # Free text spells every other scalar too, and the reader tells them apart.
            kept = (o for o in rule.options if Text() not in rule.options or isinstance(o, Text | Array | Object))
            rules.define(self._contents[place], dict.fromkeys(w for o in kept for w in self._ways(o, inner, key)))
        return f"{members} {self._tag(quoted(syntax.closer.removeprefix(syntax.fence)))}"

    def _content(self, rule: Rule, shape: Shape, key: str | None) -> str:
        """From the end of an element's opening tag to that of its closing one. None is any key without a name."""
        if (place := (rule, shape, key)) not in self._contents:
            self._contents[place] = self._rules.new_name()
            self._waiting.append(place)
        return self._contents[place]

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
        # A closing tag repeats the key, which a form is not told. So each key gets a copy of its rule to be known by.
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
        form = Form(opener, '""', opener, '""', partial(_key, beside_items=takes_items(shape)), value)
        return self.object(replace(option, named=named, required=option.required - {*left_out(shape)}), shape, form)

    def _items(self, option: Array, shape: Shape) -> list[str]:
        def item(index: int) -> str:
            content = self._content(option.item(index), shape.item(index), ITEM)
            return self._rules.any_of([f"""{self._tag('"<"')} {quoted(ITEM)} ">" {content}"""])

        rules = [*option.leading, option.others]
        limits = [index for index, rule in enumerate(rules) if not rule.options] + [0] * (not takes_items(shape))
        most = min(limits if option.most is None else [*limits, option.most], default=None)
        if most is not None and most < option.least:
            return [self._rules.terminal("/a/ & /b/")]
        count = len(option.leading) if most is None else min(len(option.leading), most)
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
        ways = [
            f"{rules.terminal(f'(({text}) {quoted(lead)}) {limit}')} {rest} {rules.terminal(_closing(key))}"
            for lead, rest in rules.splits(fence)
        ]
        typed = rules.terminal(f"(({text}) {any_closing if bounded else f'{quoted(fence)} {_closing(key)}'}) {limit}")
        return rules.any_of([*ways, rules.lazy(typed) if bounded else typed])

    def _tag(self, tag: str) -> str:
        """With its fence, which is one lexeme with it if typed."""
        rules, fence = self._rules, self._syntax.fence
        tokens = (f"{quoted(lead)} {rest} {rules.terminal(tag)}" for lead, rest in rules.splits(fence))
        return rules.any_of([*tokens, rules.terminal(f"{quoted(fence)} {tag}")])


def _closing(key: str | None) -> str:
    return f'"</" /{TAG_NAME}+/ ">"' if key is None else quoted(f"</{key}>")


def _key(option: Text | Words, *, beside_items: bool) -> str:
    """A key without a name must look neither like a closing tag nor like an item."""
    if isinstance(option, Words):
        return bare_key(option)
    return f'{bare_key(option)} & ~("/" {ANY})' + (f" & ~{quoted(ITEM)}" if beside_items else "")
