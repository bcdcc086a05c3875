"""The shapes of Anthropic's requests and responses, by the rules of `generation/protocol.py`."""

from typing import Annotated, Any, Literal, NotRequired, Required

from pydantic import Field
from typing_extensions import TypedDict  # Pydantic needs this one on Python 3.11

from rabbet._core.arguments import Overflow
from rabbet._core.options import MAX_STOP_LENGTH, MAX_STOPS
from rabbet._openai.values import Json
from rabbet._server.generation.protocol import CallExtras, Extras, Generation, Input, Nested, Option

Ignored = Annotated[Any, Field(description="It cannot change the reply, and is ignored.")]
Effort = Literal["low", "medium", "high", "xhigh", "max"]
StopReason = Literal[
    "end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded", "pause_turn"
]


class InputBlock(Input):
    """Its `type` says which other fields it has, as in Anthropic's API."""

    type: Literal[
        "text", "image", "document", "search_result", "thinking", "redacted_thinking", "tool_use", "tool_result",
        "tool_addition", "tool_removal",
    ]  # fmt: skip


class TurnConfig(Input, total=False):
    effort: Effort


class MessagesTurn(Input, total=False):
    role: Required[Literal["user", "assistant", "system"]]
    content: Required[Nested[str | list[InputBlock]]]
    clear_at: Literal["never", "next_user_message"]
    output_config: TurnConfig


class MessagesTool(Input, total=False):
    type: Literal["custom"]
    name: Required[str]
    description: str
    input_schema: Required[Json]
    input_examples: list[Json]
    strict: bool
    defer_loading: bool
    allowed_callers: list[str]


class MessagesToolChoice(Input, total=False):
    type: Required[Literal["auto", "any", "tool", "none"]]
    name: str
    disable_parallel_tool_use: bool


class ThinkingConfig(Input, total=False):
    type: Required[Literal["enabled", "adaptive", "disabled", "between_tools"]]
    budget_tokens: Annotated[int, Field(ge=0)]
    display: Literal["summarized", "omitted", "updates", "titles"]


class OutputFormat(Input):
    type: Literal["json_schema"]
    schema: Nested[Json]


class OutputConfig(TurnConfig, total=False):
    format: OutputFormat


class ContextManagement(Input, total=False):
    edits: Annotated[list[Json], Field(description="Only `clear_thinking_20251015` that keeps all.")]


class MessagesRequest(Generation, total=False):
    messages: Required[list[Nested[MessagesTurn]]]
    system: Nested[str | list[InputBlock]]
    max_tokens: Annotated[int, Field(ge=0, description="0 only puts the prompt in the cache.")]
    stop_sequences: Annotated[list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOPS)]
    tools: list[Nested[MessagesTool]]
    tool_choice: MessagesToolChoice
    thinking: ThinkingConfig
    output_config: OutputConfig
    output_format: OutputFormat
    context_management: ContextManagement
    cache_control: Ignored
    metadata: Ignored
    fallbacks: Ignored  # models for when Claude declines to answer
    # rabbet's own
    chat_template_kwargs: Json
    include_schema_in_prompt: Option
    overflow: Nested[Overflow]
    parallel_tool_calls: Option


class OutputBlock(CallExtras, total=False):
    type: Required[Literal["text", "thinking", "tool_use"]]
    text: str
    thinking: str
    signature: str
    id: str
    name: str
    input: Json


class MessagesUsage(TypedDict):
    input_tokens: Annotated[int, Field(description="Those of the prompt that were not in the cache.")]
    cache_read_input_tokens: int
    cache_creation_input_tokens: Literal[0]
    output_tokens: int
    output_tokens_details: dict[Literal["thinking_tokens"], int]
    extra: NotRequired[dict[str, float]]


class MessagesReply(Extras):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[OutputBlock]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessagesUsage


class MessagesEvent(Extras, total=False):
    type: Required[
        Literal[
            "message_start", "content_block_start", "content_block_delta", "content_block_stop", "message_delta",
            "message_stop",
        ]
    ]  # fmt: skip
    message: MessagesReply
    index: int
    content_block: OutputBlock
    delta: Json
    usage: MessagesUsage


class MessagesTokenCount(TypedDict):
    input_tokens: int


class MessagesErrorDetails(TypedDict, total=False):
    type: Required[str]
    message: Required[str]
    param: str
    code: str
    details: dict[Literal["error_code"], str]
    path: Annotated[str, Field(description="Into the schema, with the code `invalid_schema`.")]
    text: Annotated[str, Field(description="The last attempt, with the code `invalid_output`.")]


class MessagesError(TypedDict):
    type: Literal["error"]
    error: MessagesErrorDetails
