"""The round trip of every real template's calls, and the table of it. Run this file to update the manual."""

import json
import os
import re
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from os.path import commonprefix
from pathlib import Path

from support.llama_source import models_folder

import rabbet
from rabbet._core.messages import Message, ToolCall
from rabbet._templates.template import Conversation
from rabbet.testing import scripted

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "tested-templates.md"
TABLE = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)
ARGUMENTS = {
    "code": "0071",
    "count": -3,
    "flag": False,
    "inner": {"depth": {"tags": ["a, b", "ü"]}, "ratio": 0.5},
    "lines": "one\n\ttwo \\ three",
    "place": "Škagen 🦉",
    "quote": """say "hi", it's {fine}""",
}
KINDS = {str: "string", int: "integer", bool: "boolean", dict: "object"}
PROPERTIES = {key: {"type": KINDS[type(value)], "description": key} for key, value in ARGUMENTS.items()}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}
    for name, parameters in [
        ("file_note", {"type": "object", "properties": PROPERTIES, "required": ["code"]}),
        ("ping", {"type": "object", "properties": {}}),
    ]
]
CALLS = [ToolCall("call00001", "file_note", ARGUMENTS), ToolCall("call00002", "ping", {})]


@dataclass
class Trip:
    name: str
    family: str
    origin: str
    reasoning: str
    fault: str


def some(templates):
    """For sweeps that are slow: every fourth, unless ALL_TEMPLATES=1."""
    return list(templates)[:: 1 if os.environ.get("ALL_TEMPLATES") == "1" else 4]


def paths():
    return sorted((models_folder() / "templates").glob("*.jinja"), key=lambda path: path.stem.casefold())


def rendered_reply(template, calls):
    """What the template writes for the calls, from where its generation prompt ends or parts from that."""

    def text(*messages, **settings):
        conversation = Conversation(
            messages=(Message("user", "Go."), *messages), now=datetime.now(), tools=tuple(TOOLS)
        )
        return template.render_text(conversation, **settings).rpartition("Go.")[2]

    prompt = text(generation_prompt=True)
    turn = text(Message("assistant", tool_calls=tuple(calls)), generation_prompt=False)
    last_tag = re.findall(r"<[^<>]+>", prompt)[-1:]
    start = len(commonprefix([prompt, turn]))  # noqa: RUF071
    if len(prompt) - start > 200:  # instructions that history leaves out
        return turn.partition(last_tag[0])[2]
    return turn[start if start == len(prompt) else re.search(r"(<[^<>]*)?$", turn[:start]).start() :]


@cache
def scripted_model(name):
    """A model under a real template, and the list that it takes its replies from. Shared, as detection is slow."""
    script = []
    return scripted(iter(script.pop, None), chat_template=models_folder() / "templates" / f"{name}.jinja"), script


def template_of(model):
    return model.backend._plain[0].template


def loaded_dialect(model):
    return model.backend._plain[1].verified_dialect()


def round_trip(path):
    """None for a template that writes no calls."""
    model, script = scripted_model(path.stem)
    template = template_of(model)
    try:
        if not template.capabilities.writes_calls or not rendered_reply(template, CALLS[:1]):
            return None
    except rabbet.RabbetError:
        return None
    loaded = loaded_dialect(model)
    dialect, fault = loaded.dialect, loaded.tool_error
    for calls in [] if fault else [CALLS] if dialect.calls[0].several else [CALLS[:1], CALLS[1:]]:
        script.append(written := rendered_reply(template, calls))
        reply = model.chat(tools=TOOLS).send("Go.", max_tokens=2000, logprobs=True)
        # The scripted model's own choice has a probability of 1, so any other token was the grammar's doing.
        overruled = any(entry.logprob < -1 for entry in reply.logprobs)
        read = [(call.name, call.arguments) for call in reply.tool_calls]
        if overruled or reply.text or read != [(call.name, call.arguments) for call in calls]:
            fault = REASONS.get(path.stem) or f"{written!r} gave {reply.text!r} {reply.reasoning!r} {json.dumps(read)}"
    family = dialect.calls[0].family if dialect.calls else ""
    return Trip(path.stem, family, loaded.origin, dialect.reasoning.opener.strip() if dialect.reasoning else "", fault)


REASONS = dict.fromkeys(
    ["LFM2.5-8B-A1B", "LFM2.5-VL"],
    "the template does not escape its own quote inside a string, so what it writes is not Python. Other values pass",
)


def table(trips):
    def row(trip):
        reasoning = f"`{trip.reasoning}`".replace("|", "\\|") if trip.reasoning else ""
        verdict = f"no: {trip.fault}" if trip.fault else "yes"
        return f"| {trip.name} | {trip.family} | {trip.origin} | {reasoning} | {verdict} |"

    head = f"{sum(not trip.fault for trip in trips)} of {len(trips)} pass.\n\n"
    return head + "\n".join(
        ["| Template | Calls | Dialect | Reasoning | Round trip |", "|---" * 5 + "|", *map(row, trips), ""]
    )


if __name__ == "__main__":
    PAGE.write_text(
        TABLE.sub(lambda _: table([trip for path in paths() if (trip := round_trip(path))]), PAGE.read_text())
    )
