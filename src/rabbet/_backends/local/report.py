"""What `rabbet inspect` shows of a local model."""

from collections.abc import Mapping
from dataclasses import asdict
from datetime import datetime

from rabbet._backends.backend import Report, Turn
from rabbet._backends.local.prompt import PromptBuilder
from rabbet._core.messages import Message, Tool, ToolCall
from rabbet._core.options import Options
from rabbet._dialects.loading import Finding

_PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
_TIDE = Tool("tide", _PORT, "The height of the next high water.")
_SAMPLE = (
    Message("system", "Be brief."),
    Message("user", "How high is the tide in Brest?"),
    Message("assistant", tool_calls=(ToolCall("call00001", "tide", {"port": "Brest"}),)),
    Message("tool", "6.4 m", tool_call_id="call00001"),
)


def report(prompt_builder: PromptBuilder, finding: Finding, sampling: Mapping[str, float]) -> Report:
    dialect, has_tools = finding.dialect, bool(finding.dialect.calls) and not finding.fault
    turn = Turn(
        messages=_SAMPLE[: 4 if has_tools else 2], tools=(_TIDE,) * has_tools, now=datetime.now(), options=Options()
    )
    facts = {
        "Context": f"{prompt_builder.context} tokens",
        "Images": "yes" if prompt_builder.see else "no",
        "Sampling": ", ".join(f"{name} {value:g}" for name, value in sampling.items()) or "none of its own",
        "Dialect": finding.origin,
        "Reasoning": f"{dialect.reasoning.opener!r} to {dialect.reasoning.closer!r}" if dialect.reasoning else "none",
        "Tool calls": dialect.calls[0].family if has_tools else f"unsupported: {finding.fault or 'none is described'}",
    }
    return Report(facts, asdict(dialect), prompt_builder.vocabulary.spell(prompt_builder.tokenize(turn).tokens))
