"""What each kind of server honours, and under which names. Most of them ignore in silence a field that they lack."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False, kw_only=True)
class Profile:
    title: str
    fields: Mapping[str, str]  # by option; a dot leads into an object. An option that is not here is refused
    slots: int
    seeds: int = 1 << 63  # how many there are
    any_name: bool = False  # whether it answers with its one model, whichever is asked for
    reasoning_key: str | None = "reasoning_content"  # in the messages of a history
    continuation: Mapping[str, Any] | None = None  # makes it go on with the assistant's last message
    running_usage: Mapping[str, Any] = field(default_factory=dict)  # makes it count tokens in every chunk
    completes: bool = True  # raw text, with no template


def _named(options: str) -> dict[str, str]:
    return {option: option for option in options.split()}


_SAMPLERS = _named("temperature top_p presence_penalty frequency_penalty seed")
_OPENAI = _SAMPLERS | _named("max_tokens reasoning_effort logit_bias tool_choice parallel_tool_calls")
_TEMPLATE = {"template_variables": "chat_template_kwargs", "thinking": "chat_template_kwargs.enable_thinking"}
_OPEN_MODELS = _OPENAI | _TEMPLATE | _named("top_k min_p repetition_penalty")
_COUNTING = {"stream_options.continuous_usage_stats": True}

RABBET = Profile(
    title="rabbet's server",
    fields=_OPEN_MODELS
    | _named("regex grammar cache_prompt close_on_length overflow channels parse_special greedy_answer")
    | _named("cache_salt prediction adapter")
    | {"thinking_budget": "reasoning_budget_tokens"},
    slots=8,
    seeds=1 << 64,
    any_name=True,
    continuation={},
)
LLAMA = Profile(
    title="llama-server",
    fields=_OPEN_MODELS
    | _named("grammar cache_prompt")
    | {
        "repetition_penalty": "repeat_penalty",
        "thinking_budget": "thinking_budget_tokens",
        "reasoning_effort": "chat_template_kwargs.reasoning_effort",
    },
    slots=4,
    seeds=(1 << 32) - 1,  # the last one means "random"
    any_name=True,
    continuation={},
    running_usage={"timings_per_token": True},
)
VLLM = Profile(
    title="vLLM",
    fields=_OPEN_MODELS
    | {
        "regex": "structured_outputs.regex",
        "grammar": "structured_outputs.grammar",
        "thinking_budget": "thinking_token_budget",
        "cache_prompt": "cache_salt",
        "cache_salt": "cache_salt",
        "adapter": "model",
    },
    slots=128,
    continuation={"continue_final_message": True, "add_generation_prompt": False},
    running_usage=_COUNTING,
)
SGLANG = Profile(
    title="SGLang",
    fields=_OPEN_MODELS
    | {"regex": "regex", "grammar": "ebnf", "cache_prompt": "cache_salt", "cache_salt": "cache_salt"},
    slots=128,
    continuation={"continue_final_message": True},
    running_usage=_COUNTING,
)
OLLAMA = Profile(
    title="Ollama",
    fields={name: f"options.{name}" for name in (*_SAMPLERS, "top_k", "min_p")}
    | {"repetition_penalty": "options.repeat_penalty", "max_tokens": "options.num_predict"}
    | {"thinking": "think", "reasoning_effort": "think"},
    slots=4,
    seeds=(1 << 32) - 1,
    reasoning_key="thinking",
    completes=False,
)
OLLAMA_V1 = Profile(  # where its own API is too old, or out of reach
    title="Ollama's OpenAI route",
    fields=_SAMPLERS | _named("max_tokens reasoning_effort"),
    slots=4,
    reasoning_key="reasoning",
    completes=False,
)
OTHER = Profile(title="a server of unknown kind", fields=_OPENAI | _named("prediction"), slots=16, reasoning_key=None)

PROFILES = {"rabbet": RABBET, "llama-server": LLAMA, "vllm": VLLM, "sglang": SGLANG, "ollama": OLLAMA, "other": OTHER}
