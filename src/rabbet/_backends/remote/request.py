"""A turn becomes a request. Whatever it asks for is either sent in a form that the server honours, or refused."""

import secrets
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from rabbet._backends.backend import RawText, Turn
from rabbet._backends.generation_config import NEUTRAL, is_greedy, wants_right_answer, with_effort
from rabbet._backends.remote.discovery import Server
from rabbet._backends.remote.errors import ServerError
from rabbet._backends.remote.profiles import LLAMA, OLLAMA, OLLAMA_V1, OTHER, RABBET, SGLANG, VLLM, Profile
from rabbet._backends.remote.schemas import response_schema
from rabbet._constraints.lark import gbnf_rule, regex_rule
from rabbet._core.errors import SchemaError, Unsupported
from rabbet._core.messages import REASONING, Channel, Message, NamedTool, Tool, ToolCall
from rabbet._openai.errors import INVALID_SCHEMA
from rabbet._openai.messages import to_openai
from rabbet._openai.values import Json
from rabbet._templates.roles import is_prefill

_NO_LIMIT = {RABBET: -1, LLAMA: -1, VLLM: None}  # left out, a text completion ends after 16 tokens


class Request:
    """At first it holds what makes the prompt, which is enough to count tokens. `for_reply` adds the rest."""

    def __init__(self, turn: Turn, server: Server) -> None:
        self.route = "completions" if turn.raw else "chat/completions"
        self.body: Json = {"model": server.model}
        self._turn = turn if server.has_efforts else with_effort(turn, None)
        self._server, self._profile = server, server.profile
        self.is_ollama = server.profile is OLLAMA
        self.schema: object = None  # the compiled one, if it is sent
        self._optional: set[str] = set()  # fields without which the caller still gets what was asked for
        if adapter := turn.options.adapter:
            self._require("adapter", adapter)
            server.capabilities.check_adapter(adapter)
        if turn.raw:
            self._add_text(turn.raw)
        else:
            self._add_messages()
            self._add_tools()
            self._add_thinking()

    def for_reply(self) -> "Request":
        self._put({"stream": True, "stream_options.include_usage": True})
        self._optional.add("stream_options")
        self._add_sampling()
        self._add_ending()
        self._add_logprobs()
        self._add_constraint()
        if prediction := self._turn.options.prediction:
            self._suggest("prediction", {"type": "content", "content": prediction})
        return self.with_caching()

    def with_caching(self) -> "Request":
        options = self._turn.options
        if options.cache_salt is not None:
            self._require("cache_salt", options.cache_salt)
        if not options.cache_prompt:
            salted = self._profile.fields.get("cache_prompt") == "cache_salt"
            self._require("cache_prompt", secrets.token_hex(16) if salted else False)
        return self

    def blames_schema(self, error: ServerError) -> bool:
        """Servers word that in too many ways to know. If the cause lies elsewhere, the next request will show it."""
        if self.schema is None or error.overflow:
            return False
        if self._profile is RABBET:
            return error.details.get("code") == INVALID_SCHEMA
        return error.names_schema or error.refuses

    def adjust(self, error: ServerError) -> bool:
        """Changes what the server objects to, if the request then still means the same."""
        body = self.body
        field = "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
        limit = body.get(field) or 0
        if overflow := error.overflow:  # here a reply ends with the context; some servers want to be promised that
            room = overflow.context - overflow.prompt_tokens - 1
            if 0 < room < limit:
                body[field] = room
            return 0 < room < limit
        if not error.refuses:
            return False
        if limit and field == "max_tokens" and "max_completion_tokens" in error.message:
            body["max_completion_tokens"] = body.pop("max_tokens")
            return True
        # OpenAI takes a prediction only without many other fields, and may blame either.
        named = [name for name in self._optional if name in body and (name in error.message or name == "prediction")]
        for name in named:
            del body[name]
        return bool(named)

    def _put(self, values: Mapping[str, Any]) -> None:
        for path, value in values.items():
            outer, _, name = path.rpartition(".")
            (self.body.setdefault(outer, {}) if outer else self.body)[name] = value

    def _require(self, option: str, value: object) -> None:
        if option not in self._profile.fields:
            raise self._server.refusal(option.replace("thinking_budget", "a budget for thinking"))
        self._put({self._profile.fields[option]: value})

    def _add_text(self, raw: RawText) -> None:
        if not self._profile.completes:
            raise self._server.refusal("complete: it applies the chat template even to raw text")
        self.body["prompt"] = raw.text
        if raw.parse_special is False or self._profile is RABBET:  # the others always parse them
            self._require("parse_special", bool(raw.parse_special))

    def _add_messages(self) -> None:
        turn, profile = self._turn, self._profile
        self.body["messages"] = [_write_message(message, turn.channels, profile) for message in turn.messages]
        if is_prefill(turn.messages):
            if profile.continuation is None:
                raise self._server.refusal("a last message of the assistant's, to be continued")
            self._put(profile.continuation)
        if profile is RABBET:
            self._put({"channels": [asdict(channel) for channel in turn.channels], "overflow": turn.overflow})
        elif turn.overflow == "slide":
            raise self._server.refusal('overflow="slide"')

    def _add_tools(self) -> None:
        tools, options = self._turn.tools, self._turn.options
        choice, chosen = options.tool_choice, self._turn.chosen_tools()
        if not tools or (choice == "none" and "tool_choice" not in self._profile.fields):
            return
        if not self._server.capabilities.tools:
            raise Unsupported("the server's chat template has no place for tools")
        named = isinstance(choice, NamedTool)
        if named and self._profile is LLAMA:  # it takes a name for "auto"
            tools, choice = chosen, "required"
        self.body["tools"] = [self._write_tool(tool) for tool in tools]
        if choice != "auto":
            written = choice if isinstance(choice, str) else {"type": "function", "function": {"name": choice.name}}
            self._require("tool_choice", written)
        if named or not options.parallel_tool_calls:
            self._require("parallel_tool_calls", False)
            if options.parallel_tool_calls:
                self._optional.add("parallel_tool_calls")
        elif self._profile is LLAMA:
            self._require("parallel_tool_calls", True)

    def _write_tool(self, tool: Tool) -> Json:
        """Under `strict`, OpenAI refuses most schemas. Arguments are checked here in any case."""
        written = replace(tool, parameters=tool.as_sent or tool.parameters).as_openai()
        if tool.strict and self._profile is not OTHER:
            written["function"]["strict"] = True
        return written

    def _add_thinking(self) -> None:
        options = self._turn.options
        thinking = False if options.thinking == 0 else options.thinking
        effort = options.reasoning_effort if self._server.has_efforts else None
        if options.template_variables:
            self._require("template_variables", dict(options.template_variables))
        if self._profile is OLLAMA_V1 and thinking is False:
            thinking, effort = None, "none"
        elif self._profile in (LLAMA, OLLAMA) and effort == "none" and thinking is None:
            thinking = False
        if thinking is not None:
            self._require("thinking", bool(thinking))
        if thinking and thinking is not True:
            self._require("thinking_budget", thinking)
        if effort and thinking is not False and not (self.is_ollama and effort == "none"):
            self._require("reasoning_effort", effort)

    def _add_sampling(self) -> None:
        """What the caller left open is left to the server, which has the model's own settings."""
        turn, known = self._turn, self._profile.fields
        given, greedy = turn.options.sampling, wants_right_answer(turn) and is_greedy(turn)
        for name, value in given.items():
            if name not in NEUTRAL or value != NEUTRAL[name]:
                self._require(name, self._sampling_value(name, value))
            elif name in known:
                self._suggest(name, self._sampling_value(name, value))
            elif self._profile in (OTHER, OLLAMA_V1):  # it may have another default, and may know the option
                self._put({name: value})
                self._optional.add(name)
        if "greedy_answer" in known:  # it cannot tell a batch's row, or a schema that is only shown
            if greedy or turn.options.greedy_answer is False:
                self._require("greedy_answer", greedy)
            return
        if greedy and given.get("temperature"):
            raise self._server.refusal("greedy_answer together with a temperature for the reasoning")
        if greedy and "temperature" not in given:
            (self._require if turn.options.greedy_answer else self._suggest)("temperature", 0)
        if given.get("temperature", 0 if greedy else None) == 0 and "repetition_penalty" not in given:
            self._suggest("repetition_penalty", 1)

    def _suggest(self, option: str, value: object) -> None:
        """Sends what the request can do without, where the server takes it."""
        if option in self._profile.fields:
            self._require(option, value)
            self._optional.add(self._profile.fields[option])

    def _sampling_value(self, name: str, value: Any) -> object:
        match name:
            case "seed":
                return value % self._profile.seeds
            case "logit_bias":
                return {str(token): bias for token, bias in value.items()}
            case "top_k" if self._profile is SGLANG:
                return value or -1
        return value

    def _add_ending(self) -> None:
        turn, profile, context = self._turn, self._profile, self._server.capabilities.context
        if limit := turn.options.max_tokens:
            self._require("max_tokens", min(limit, context) if context and profile in (VLLM, SGLANG) else limit)
        elif turn.raw and (profile in _NO_LIMIT or context):
            self._require("max_tokens", _NO_LIMIT.get(profile, context))
        elif turn.raw:
            raise self._server.refusal("complete without max_tokens")
        if not turn.options.stop:
            return
        # Stop strings are looked for here, since servers also stop inside reasoning. But hanging up forfeits the
        # count of tokens, so a server that cannot tell it along the way has to stop by itself.
        if profile.running_usage:
            self._put(profile.running_usage)
        elif profile is RABBET:
            self.body["stop"] = turn.options.stop
        elif not (turn.channels or turn.schema):
            self.body["stop"] = turn.options.stop
            self._optional.add("stop")

    def _add_logprobs(self) -> None:
        if (alternatives := self._turn.options.logprobs) is None:
            return
        if self._profile is LLAMA:
            if self._turn.tools:
                raise self._server.refusal("logprobs together with tools")
            alternatives = max(alternatives, 1)  # or it gives none at all
        self._put({"logprobs": alternatives} if self._turn.raw else {"logprobs": True, "top_logprobs": alternatives})

    def _add_constraint(self) -> None:
        turn, options = self._turn, self._turn.options
        if self._profile is RABBET:  # the schema is in the prompt already, and retries are made from here
            self._put({"include_schema_in_prompt": False, "fallback": "raw"})
        if options.close_on_length:
            self._require("close_on_length", True)
        for name, source, check in (("regex", options.regex, regex_rule), ("grammar", options.grammar, gbnf_rule)):
            if source is not None:
                check(source)
                if conflict := self._conflict():
                    raise self._server.refusal(f"{name} together with {conflict}")
                self._require(name, source.removeprefix("\ufeff") if name == "grammar" else source)
        if turn.schema and options.use_grammar:
            self._add_schema(response_schema(turn.schema, self._profile))
            self.schema = turn.schema.compiled

    def _add_schema(self, schema: object) -> None:
        raw, profile = self._turn.raw, self._profile
        if conflict := "raw text" if raw and profile is OTHER else self._conflict():
            raise SchemaError(f"{profile.title} cannot enforce a schema together with {conflict}")
        if raw and profile is LLAMA:  # it reads `response_format` only in chats
            self.body["json_schema"] = schema
        else:
            self.body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}

    def _conflict(self) -> str:
        """Other servers constrain the whole reply from its start, which leaves no way to call or to continue."""
        if self._profile is RABBET:
            return ""
        if self._turn.tools and self._turn.options.tool_choice != "none":
            return "tools"
        return "an answer that has begun" if self._turn.prefill and self._turn.prefill.text else ""


def _write_message(message: Message, channels: tuple[Channel, ...], profile: Profile) -> Json:
    # Servers refuse a history whose arguments do not parse.
    calls = (ToolCall(call.id, call.name, call.shown_arguments) for call in message.tool_calls)
    message = replace(message.with_preamble(), tool_calls=tuple(calls))
    if "channels" in profile.fields:
        return to_openai(message)
    # The channels that later prompts show go back into the text.
    shown = [channel for channel in channels if channel.in_prompt and message.channels.get(channel.name)]
    preamble = "".join(channel.opener + message.channels[channel.name] + channel.closer for channel in shown)
    written = to_openai(replace(message, preamble=preamble, channels={}).with_preamble())
    if message.role == "developer":  # few templates know the role
        written["role"] = "system"
    if message.reasoning and profile.reasoning_key and all(channel.name != REASONING for channel in shown):
        written[profile.reasoning_key] = message.reasoning
    return written
