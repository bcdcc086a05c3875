"""`/v1/completions`"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rabbet._chat.model import Model
from rabbet._chat.reply import Reply
from rabbet._core.errors import InvalidRequest
from rabbet._core.events import Event, Finish, Logprob, TextDelta
from rabbet._server.choices import Choices
from rabbet._server.encoder import Job
from rabbet._server.errors import Json
from rabbet._server.fields import blaming, choices_of, flag, refuse_unsupported, response_schema, sampling_options
from rabbet._server.known_fields import read_fields
from rabbet._server.limits import MAX_CHOICES, check_limit

_MAX_PROMPT_CHOICES = 4 * MAX_CHOICES  # clients send prompts in batches of 20
_DEFAULT_MAX_TOKENS = 16  # OpenAI's, for free text
_FIELDS = (
    "add_special_tokens", "best_of", "echo", "json_schema", "logprobs", "max_completion_tokens", "n", "parse_special",
    "prompt", "response_format",
)  # fmt: skip


def read(model: Model, name: str, body: Json) -> Job:
    body = read_fields(body, _FIELDS)
    with blaming(body, "prompt"):
        return _job(model, name, body)


def _job(model: Model, name: str, body: Json) -> Job:
    refuse_unsupported(body, {"add_special_tokens": (True,), "best_of": (1, body.get("n", 1))})
    echoes, logprobs = flag(body, "echo"), body.get("logprobs", False)
    if echoes and logprobs is not False:
        raise InvalidRequest("echo cannot be used with logprobs: the prompt's tokens have none", "echo")
    schema, options = response_schema(body), sampling_options(body)
    if "max_tokens" not in body and not (schema or {"grammar", "regex", "max_tokens"} & options.keys()):
        options["max_tokens"] = _DEFAULT_MAX_TOKENS
    # Whoever calls this route writes the model's markup themselves, as editors do to fill in code.
    options |= {"schema": schema, "logprobs": logprobs, "parse_special": flag(body, "parse_special", True)}
    prompts, choices = _prompts(body.get("prompt")), choices_of(body, options)
    check_limit("prompt", len(prompts) * len(choices), _MAX_PROMPT_CHOICES, "choices in all")
    streams = [model.stream_completion(prompt, **choice) for prompt in prompts for choice in choices]
    spelling = _Texts([prompt for prompt in prompts for _ in choices], echoes, logprobs is not False)
    return Choices(streams, spelling, name, body)


def _prompts(prompt: object) -> list[str]:
    prompts: list[Any] = prompt if isinstance(prompt, list) else [prompt]
    if not prompts or not all(isinstance(each, str) for each in prompts):
        raise InvalidRequest("prompt must be a string or a list of strings", "prompt")
    return prompts


@dataclass
class _Texts:
    prompts: Sequence[str]  # by choice
    echoes: bool
    reports_logprobs: bool
    _spelled: Counter[int] = field(default_factory=Counter)  # characters, by choice

    prompt_field = "prompt"
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def whole(self, index: int, reply: Reply) -> Json:
        return self._choice(index, (self.prompts[index] if self.echoes else "") + reply.text, reply.logprobs)

    def opening(self, index: int) -> Json | None:
        return self._choice(index, self.prompts[index], ()) if self.echoes else None

    def piece(self, index: int, event: Event) -> Json | None:
        if not isinstance(event, TextDelta | Finish):
            return None
        return self._choice(index, event.text if isinstance(event, TextDelta) else "", event.logprobs)

    def _choice(self, index: int, text: str, logprobs: Sequence[Logprob]) -> Json:
        if not self.reports_logprobs:
            return {"text": text, "logprobs": None}
        offsets = []
        for logprob in logprobs:
            offsets.append(len(self.prompts[index]) + self._spelled[index])
            self._spelled[index] += sum(byte & 0xC0 != 0x80 for byte in logprob.bytes)
        columns = {
            "tokens": [logprob.token for logprob in logprobs],
            "token_logprobs": [logprob.logprob for logprob in logprobs],
            "top_logprobs": [{each.token: each.logprob for each in (*logprob.top, logprob)} for logprob in logprobs],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": columns}
