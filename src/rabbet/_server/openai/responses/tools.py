"""Function, custom, search and namespace tools, as the flat list of functions that a model is shown."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Literal

from rabbet._chat.tools import MAX_TOOLS
from rabbet._core.arguments import check_choice
from rabbet._core.errors import InvalidRequest, SchemaError
from rabbet._core.messages import Tool
from rabbet._openai.tools import checked_name, read_function
from rabbet._openai.values import Json, invalid, objects, optional, required
from rabbet._schemas.arguments import arguments_of
from rabbet._schemas.python_types.patterns import Outline
from rabbet._server.openai.responses.lark import lark_pattern, regex_grammar

CUSTOM_ARGUMENT = "input"  # to the model, a custom tool is a function of this one string
SEARCH = ("", "")  # the namespace and name of the client's search for more tools, which has neither
_SEARCH_NAME = "tool_search"
_MODES = ("auto", "none", "required")
_OWN_KINDS = ("function", "custom")
_MAX_JOINED = 120  # leaves a number room within the limit on names


@dataclass(frozen=True)
class Callee:
    """A tool under the client's own name for it."""

    name: str
    namespace: str
    kind: Literal["function", "custom", "tool_search"]
    tool: Tool  # named as in errors, with its namespace
    deferred: bool  # whether it waits for a search to find it
    unenforced: bool = False  # whether it has a grammar that can only be shown


class Tools:
    def __init__(self, declarations: Iterable[tuple[Json, str]], discoveries: Iterable[tuple[Json, str]]) -> None:
        self.served: list[Json] = []  # the declarations that are not skipped
        self.skipped: list[str] = []
        self._callees: dict[tuple[str, str], Callee] = {}
        self._overviews: dict[str, str] = {}  # by namespace
        for declaration, where in declarations:
            self.served += self._declare(declaration, where, found=False)
        for declaration, where in discoveries:
            self._declare(declaration, where, found=True)
        self._aliases = _aliases(self._callees)
        self.offered = {self._aliases[key]: callee for key, callee in self._callees.items()}  # by the model's name

    def alias(self, namespace: str, name: str) -> str:
        """The model's name for a tool, also for one in the history that is no longer declared."""
        return self._aliases.get((namespace, name)) or _joined(namespace, name)

    def aliases_in(self, declaration: Json) -> list[str]:
        """Of a tool that has been declared, or of a namespace's members."""
        nested = declaration["type"] == "namespace"
        namespace, members = (declaration["name"], declaration["tools"]) if nested else ("", [declaration])
        return [self.alias(namespace, tool["name"]) for tool in members if tool["type"] in _OWN_KINDS]

    def choose(self, choice: object) -> str | Json:
        """The library's `tool_choice`. A list of allowed tools narrows what is offered."""
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            check_choice("tool_choice.mode", mode := choice.get("mode"), ("auto", "required"))
            required(choice, "tools", list, "tool_choice")
            allowed = {name for entry in objects(choice, "tools", "tool_choice") for name in self._allowed(*entry)}
            self.offered = {alias: callee for alias, callee in self.offered.items() if alias in allowed}
            choice = mode
        elif isinstance(choice, dict):
            if (kind := choice.get("type")) == "namespace" or not (forced := self._allowed(choice, "tool_choice")):
                raise invalid("tool_choice", f"can force only a tool that the client runs, not {kind!r:.40}")
            self._defer(but=forced[0])
            return {"type": "function", "function": {"name": forced[0]}}
        else:
            self._defer()
        check_choice("tool_choice", choice, _MODES)
        if choice == "required" and not self.offered:
            raise invalid("tool_choice", "requires a call, but no function or custom tool can be called")
        return str(choice)

    def functions(self) -> list[Tool]:
        """A namespace is described once, ahead of its first tool."""
        overviews, functions = dict(self._overviews), []
        for alias, callee in self.offered.items():
            description = _paragraphs(overviews.pop(callee.namespace, ""), callee.tool.description)
            functions.append(replace(callee.tool, name=alias, description=description))
            arguments_of(functions[-1])  # refuses a mistake now
        return functions

    def relaxed(self, reported: Iterable[str]) -> list[str]:
        """What the library reports, in the client's names, and the grammars that were only shown."""
        paths = [(self.offered[alias], path) for alias, _, path in (entry.partition(": ") for entry in reported)]
        paths += [(callee, "") for callee in self.offered.values() if callee.unenforced]
        named = (f"{callee.tool.name}: {'/format' if callee.kind == 'custom' else path}" for callee, path in paths)
        return list(dict.fromkeys(named))

    def _defer(self, but: str = "") -> None:
        """Without a search of the client's, nothing could find a deferred tool, so it is shown from the start."""
        if SEARCH in self._callees:
            self.offered = {alias: tool for alias, tool in self.offered.items() if not tool.deferred or alias == but}

    def _declare(self, declaration: Json, where: str, *, found: bool) -> list[Json]:
        """Gives what is served of it."""
        if declaration.get("type") != "namespace":
            return [declaration] if self._add(declaration, where, "", found=found) else []
        namespace = checked_name(declaration.get("name"), f"{where}.name")
        if description := optional(declaration, "description", str, where):
            self._overviews[namespace] = f"About the tools of {namespace}: {description}"
        required(declaration, "tools", list, where)
        tools = objects(declaration, "tools", where)
        members = [tool for tool, at in tools if self._add(tool, at, namespace, found=found)]
        return [declaration | {"description": description, "tools": members}]

    def _add(self, declaration: Json, where: str, namespace: str, *, found: bool) -> bool:
        kind = required(declaration, "type", str, where)
        searches = kind == "tool_search" and declaration.get("execution") == "client" and not namespace
        if served := kind in _OWN_KINDS or searches:
            callee = _callee(declaration, where, namespace)
            if (key := (namespace, callee.name)) in self._callees and not found:  # searches may find a tool again
                raise InvalidRequest(f"two tools are named {callee.tool.name}", f"{where}.name")
            self._callees[key] = replace(callee, deferred=False) if found else callee
        else:
            self.skipped.append(f"{where}: {kind:.80}")
        if len(self._callees) + len(self.skipped) > MAX_TOOLS:
            raise InvalidRequest(f"a request takes up to {MAX_TOOLS} tools, with those in namespaces", "tools")
        return served

    def _allowed(self, entry: Json, where: str) -> list[str]:
        if (kind := required(entry, "type", str, where)) == "namespace":
            namespace = required(entry, "name", str, where)
            if not (members := [alias for alias, tool in self.offered.items() if tool.namespace == namespace]):
                raise invalid(f"{where}.name", f"is {namespace!r:.140}, but there is no such namespace")
            return members
        if kind == "tool_search" and SEARCH in self._aliases:
            return [self._aliases[SEARCH]]
        return [self._named(entry, where)] if kind in _OWN_KINDS else []

    def _named(self, entry: Json, where: str) -> str:
        """The API's choices have no namespace, so a bare name will do where only one tool bears it."""
        name, namespace = required(entry, "name", str, where), optional(entry, "namespace", str, where)
        if alias := self._aliases.get((namespace, name)):
            return alias
        found = [alias for alias, each in self.offered.items() if not namespace and name in (each.name, each.tool.name)]
        if len(found) != 1:
            cause = "several namespaces have such a tool: add namespace" if found else "there is no such tool"
            raise invalid(f"{where}.name", f"is {name!r:.140}, but {cause}")
        return found[0]


def _callee(declaration: Json, where: str, namespace: str) -> Callee:
    kind = declaration["type"]
    name = "" if kind == "tool_search" else checked_name(declaration.get("name"), f"{where}.name")
    label = f"{namespace}.{name}" if namespace else name or _SEARCH_NAME
    deferred = optional(declaration, "defer_loading", bool, where)
    if kind == "custom":
        tool, unenforced = _custom(declaration, where, label)
        return Callee(name, namespace, kind, tool, deferred, unenforced)
    try:
        return Callee(name, namespace, kind, read_function(declaration, where, label), deferred)
    except SchemaError as error:
        if not declaration.get("strict"):
            raise
        raise invalid(f"{where}.parameters", f"is refused: {error}") from error


def _custom(declaration: Json, where: str, name: str) -> tuple[Tool, bool]:
    """Also gives `Callee.unenforced`."""
    hint = f"The tool's whole text goes in the argument {CUSTOM_ARGUMENT}."
    description = _paragraphs(optional(declaration, "description", str, where), hint)
    form, where = optional(declaration, "format", dict, where), f"{where}.format"
    check_choice(f"{where}.type", kind := form.get("type", "text"), ("text", "grammar"))
    if kind == "text":
        return Tool(name, _one_string({}), description), False
    check_choice(f"{where}.syntax", syntax := form.get("syntax"), ("lark", "regex"))
    definition = required(form, "definition", str, where)
    description += f" It must match this {'regex' if syntax == 'regex' else 'Lark grammar'}:\n{definition}"
    outline = lark_pattern(grammar := definition if syntax == "lark" else regex_grammar(definition))
    if syntax == "regex" and not outline:  # it is not Rust's, so it is enforced or refused as a schema's is
        outline = Outline(f"^(?:{definition.removeprefix('^')})$", exact=True)
    tool = Tool(name, _one_string({}), description)
    if not outline:
        return tool, bool(grammar)
    # The pattern steers the text. If it allows more than the grammar, each call is also checked, and retried.
    grammars = {} if outline.exact else {CUSTOM_ARGUMENT: grammar}
    return replace(tool, as_validated=_one_string({"pattern": outline.pattern}), grammars=grammars), False


def _one_string(keywords: Json) -> Json:
    return {
        "type": "object",
        "properties": {CUSTOM_ARGUMENT: {"type": "string", **keywords}},
        "required": [CUSTOM_ARGUMENT],
        "additionalProperties": False,
    }


def _aliases(keys: Collection[tuple[str, str]]) -> dict[tuple[str, str], str]:
    """Plain tools keep their names. Others give way, with a number."""
    aliases = {key: key[1] for key in keys if not key[0] and key[1]}
    taken = set(aliases.values())
    for key in keys:
        if key not in aliases:
            joined = _joined(*key)
            candidates = chain([joined], (f"{joined}_{number}" for number in count(2)))
            aliases[key] = next(name for name in candidates if name not in taken)
            taken.add(aliases[key])
    return aliases


def _joined(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}"[-_MAX_JOINED:] if namespace else name or _SEARCH_NAME


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
