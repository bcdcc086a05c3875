"""Tells the model of its tools, where the template does not."""

import json
from collections.abc import Sequence

from rabbet._dialects.description import Calls
from rabbet._dialects.markup import ID, INDEX, NAME
from rabbet._messages import Tool


def briefing(tools: Sequence[Tool], calls: Calls, *, lists_tools: bool) -> str:
    syntax = calls.arguments
    quote = "" if syntax.bare_strings else syntax.fence or '"'
    argument = f"{syntax.opener}parameter{syntax.assign_for('string')}{quote}value{quote}{syntax.closer}"
    example = (calls.opener + calls.header + argument + calls.trailer + calls.closer).strip()
    example = example.replace(NAME, "tool_name").replace(ID, "call00001").replace(INDEX, "0")
    listed = "\n".join(json.dumps(tool._as_openai()["function"], ensure_ascii=False) for tool in tools)
    usage = f"To call a tool, write:\n{example}\nWhen you have its result, answer in plain words."
    return f"You can call these tools:\n{listed}\n\n{usage}" if lists_tools else usage
