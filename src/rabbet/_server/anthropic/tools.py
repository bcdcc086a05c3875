"""A request's tools, and which of them the model is offered by the end of the conversation."""

import json

from rabbet._chat.tools import MAX_TOOLS
from rabbet._core.errors import InvalidRequest, SchemaError
from rabbet._core.messages import Tool
from rabbet._openai.tools import checked_name, checked_parameters, read_function
from rabbet._openai.values import Json, invalid, objects, optional
from rabbet._schemas.arguments import arguments_of
from rabbet._server.anthropic import protocol
from rabbet._server.body import check_limit
from rabbet._server.generation.fields import validated, with_field


class Tools:
    """A tool with `defer_loading` is hidden until a message or `tool_choice` names it."""

    def __init__(self, body: Json) -> None:
        self._declared: dict[str, tuple[Json, str]] = {}  # by name, each with its path
        self._offered: set[str] = set()
        given = list(objects(body, "tools"))
        # Anthropic's own search only spares the model from reading every tool. Here it reads them.
        searched = any(_is_search(tool) for tool, _ in given)
        for tool, where in given:
            if not _is_search(tool):
                if isinstance(tool.get("name"), str) and tool["name"] in self._declared:
                    raise InvalidRequest(f"two tools are named {tool['name']:.140}", where)
                name = self._declare(tool, where)
                if searched or not optional(tool, "defer_loading", bool, where):
                    self._offered.add(name)

    def offer(self, name: str, where: str) -> None:
        if name not in self._declared:
            raise invalid(where, f"is {name!r:.140}, but there is no such tool")
        self._offered.add(name)

    def change(self, block: Json, where: str) -> str:
        """Follows a `tool_addition` or a `tool_removal`, and gives what the model is told of it."""
        match block["type"], block.get("tool"):
            case "tool_addition", {"type": "tool_definition", "definition": dict(tool)}:
                return self.refer(self._declare(tool, f"{where}.tool.definition"), where)
            case "tool_addition", {"type": "tool_reference", "name": str(name)}:
                return self.refer(name, f"{where}.tool.name")
            case "tool_removal", {"type": "tool_reference", "name": str(name)}:
                self._offered.discard(name)
                return f"The tool {name} can no longer be called."
        raise invalid(f"{where}.tool", "must be a tool_reference with a name, or a tool_definition to add")

    def refer(self, name: str, where: str) -> str:
        """Gives only its name to tell the model, since the tool itself joins those that it is shown."""
        self.offer(name, where)
        return f"The tool {name} can now be called."

    def offered(self) -> list[Tool]:
        check_limit("tools", len(self._offered), MAX_TOOLS, "tools")  # before any is compiled
        return [_read(*entry) for name, entry in self._declared.items() if name in self._offered]

    def _declare(self, tool: Json, where: str) -> str:
        if (kind := tool.get("type")) not in (None, "custom"):
            # Claude Code knows by the first words to ask again without a tool that it had added by itself.
            cause = f"Input tag {kind!r:.60} names a tool that is built into Claude, or that Anthropic's servers run"
            raise InvalidRequest(f"{where}: {cause}. Here a tool needs an input_schema, and you run it", where)
        self._declared[name := checked_name(tool.get("name"), f"{where}.name")] = tool, where
        return name


def _is_search(tool: Json) -> bool:
    return str(tool.get("type")).startswith("tool_search_tool_")


def _read(given: Json, where: str) -> Tool:
    declared = validated(given, protocol.MessagesTool, where)
    if "direct" not in declared.get("allowed_callers", ["direct"]):
        raise invalid(f"{where}.allowed_callers", "must include direct, since no code is run here")
    examples = [f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in declared.get("input_examples", ())]
    function = {
        "name": declared["name"],
        "description": "\n".join(filter(None, [declared.get("description"), *examples])),
        "parameters": checked_parameters(declared["input_schema"], declared["name"], f"{where}.input_schema"),
        "strict": declared.get("strict"),
    }
    try:
        arguments_of(tool := read_function(function, where))
    except SchemaError as error:
        raise with_field(error, f"{where}.input_schema") from None
    return tool
