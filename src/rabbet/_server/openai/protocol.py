"""The shapes of OpenAI's requests and responses, by the rules of `generation/protocol.py`."""

from typing import Annotated, Literal, NotRequired, Required

from pydantic import Field
from typing_extensions import TypedDict  # Pydantic needs this one on Python 3.11

from rabbet._core.arguments import Effort
from rabbet._core.events import FinishReason
from rabbet._core.messages import Role
from rabbet._openai.values import Json
from rabbet._server.generation.protocol import CallExtras, Extras, Generation, Input, Nested, Option, Turn
from rabbet._server.settings import MAX_CHOICES

FormatType = Literal["text", "json_object", "json_schema"]
Verbosity = Literal["low", "medium", "high"]


class Part(Input, total=False):
    type: Required[Literal["text", "refusal", "image_url"]]
    text: str
    refusal: str
    image_url: Annotated[str | Json, Field(description="A data URL, or an object with one as `url`, and a `detail`.")]


class FunctionCall(Input, total=False):
    name: str
    arguments: str | Json


class InputCall(Input):
    id: str
    function: FunctionCall


class InputMessage(Input, total=False):
    role: Required[Role]
    content: str | list[str | Part]
    name: str
    reasoning_content: str
    channels: dict[str, str]
    tool_calls: list[InputCall]
    tool_call_id: str


class Function(Input, total=False):
    name: str
    description: str
    parameters: Json
    strict: bool


class Tool(Input):
    type: NotRequired[Literal["function"]]
    function: Function


class NamedSchema(Input, total=False):
    name: Nested[str]
    description: Nested[str]
    schema: Nested[Json | bool]
    strict: Nested[bool]  # some clients send "true"


class ResponseFormat(NamedSchema, total=False):
    type: Nested[FormatType]
    json_schema: NamedSchema


class StreamOptions(Input, total=False):
    include_usage: bool
    include_retries: Annotated[bool, Field(description="Chat completions only. No attempt is held back.")]


class _Choices(Generation, total=False):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)]
    max_completion_tokens: Nested[int]
    response_format: ResponseFormat
    stream_options: StreamOptions


class ChatRequest(_Choices, Turn, total=False):
    messages: Required[list[Nested[InputMessage]]]
    tools: list[Nested[Tool]]
    logprobs: bool
    include_reasoning: bool
    verbosity: Verbosity
    add_generation_prompt: Nested[bool]
    continue_final_message: Nested[bool]
    add_special_tokens: Literal[False]


class CompletionRequest(_Choices, total=False):
    prompt: Required[Nested[str | list[str]]]
    logprobs: Option
    echo: bool
    parse_special: bool
    best_of: Annotated[Nested[int], Field(description="Only 1, or the same as `n`.")]
    add_special_tokens: Literal[True]


class TextFormat(Input, total=False):
    type: FormatType
    name: str
    description: str
    schema: Nested[Json]
    strict: bool


class TextOptions(Input, total=False):
    format: TextFormat
    verbosity: Verbosity


class ResponseRequest(Turn, total=False):
    input: Nested[str | list[Json]]
    instructions: str
    tools: Nested[list[Json]]
    text: TextOptions
    max_output_tokens: Nested[int]
    previous_response_id: str
    store: bool
    truncation: Literal["auto", "disabled"]
    include: list[Nested[str]]
    metadata: dict[str, str]
    stream_options: Nested[Json]


class PageQuery(TypedDict, total=False):
    after: str
    limit: Annotated[int, Field(ge=1, le=100)]
    order: Literal["asc", "desc"]


class GrammarRequest(TypedDict):
    schema: Json | bool


class Call(CallExtras, total=False):
    index: Annotated[int, Field(description="Only in a stream.")]
    id: str
    type: Literal["function"]
    function: Required[dict[Literal["name", "arguments"], str]]


class Message(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: str
    channels: dict[str, str]
    tool_calls: list[Call]


class Logprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: NotRequired[list["Logprob"]]


class Logprobs(TypedDict):
    content: list[Logprob]
    refusal: None


class LogprobColumns(TypedDict):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class _Choice(Extras):
    index: int
    finish_reason: FinishReason | None


class ChatChoice(_Choice):
    message: Message
    logprobs: Logprobs | None


class Retry(TypedDict):
    """An attempt failed, and the choice's deltas so far are void."""

    attempt: int
    reason: str


class ChunkChoice(_Choice):
    retry: NotRequired[Retry]
    delta: Message
    logprobs: Logprobs | None


class TextChoice(_Choice):
    text: str
    logprobs: LogprobColumns | None


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]
    completion_tokens_details: dict[Literal["reasoning_tokens"], int]
    extra: dict[str, float]


class _Heading(TypedDict):
    id: str
    created: int
    model: str
    usage: NotRequired[Usage]


class ChatCompletion(_Heading):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ChatChunk(_Heading):
    object: Literal["chat.completion.chunk"]
    choices: list[ChunkChoice]


class Completion(_Heading):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class ErrorDetails(TypedDict):
    type: str
    message: str
    param: str | None
    code: str | None
    path: NotRequired[Annotated[str, Field(description="Into the schema, with the code `invalid_schema`.")]]
    text: NotRequired[Annotated[str, Field(description="The last attempt, with the code `invalid_output`.")]]


class ErrorResponse(TypedDict):
    type: NotRequired[Annotated[Literal["error"], Field(description="Only in a stream.")]]
    error: ErrorDetails


class OutputItem(CallExtras, total=False):
    id: Required[str]
    type: Required[Literal["message", "reasoning", "function_call", "custom_tool_call", "tool_search_call"]]
    status: Required[Literal["in_progress", "completed", "incomplete"]]
    role: Literal["assistant"]
    content: list[Json]
    summary: list[Json]
    encrypted_content: str
    call_id: str
    name: str
    namespace: str
    arguments: str | Json
    input: str
    execution: Literal["client"]


class ResponseUsage(TypedDict):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    extra: dict[str, float]


class Response(Extras):
    """It also repeats the request's settings, such as `instructions`, `tools` and `metadata`."""

    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed", "cancelled"]
    output: list[OutputItem]
    usage: ResponseUsage | None
    error: Json | None
    incomplete_details: Json | None
    reasoning: dict[Literal["effort", "summary"], Effort | None]
    store: bool
    adapter: NotRequired[str]
    skipped: NotRequired[list[str]]
    channels: NotRequired[dict[str, str]]


class ResponseEvent(TypedDict, total=False):
    """Its `type` says which other fields it has, as in OpenAI's API."""

    type: Required[str]
    sequence_number: Required[int]
    response: Response
    item: OutputItem
    delta: str
    error: ErrorDetails


class DeletedResponse(TypedDict):
    id: str
    object: Literal["response.deleted"]
    deleted: Literal[True]


class ItemPage(TypedDict):
    object: Literal["list"]
    data: list[Json]
    first_id: str | None
    last_id: str | None
    has_more: bool


class TokenCount(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int


class Grammar(TypedDict):
    object: Literal["grammar"]
    grammar: str


class ModelFacts(TypedDict):
    kind: Literal["chat", "embedding", "reranker"]
    context: int | None
    images: bool
    slots: int | None
    loaded: bool


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: Literal["rabbet"]
    parent: NotRequired[str]  # an adapter's base model
    meta: ModelFacts
    # Anthropic's
    type: Literal["model"]
    display_name: str
    created_at: str
    lifecycle: Literal["active"]
    max_input_tokens: int | None


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]
    has_more: Literal[False]
    first_id: str | None
    last_id: str | None
