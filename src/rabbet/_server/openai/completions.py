"""`/v1/completions`"""

from collections import Counter
from collections.abc import Sequence

from rabbet._chat.reply import Reply
from rabbet._chat.stream import Stream
from rabbet._core.events import Event, Finish, Logprob, TextDelta
from rabbet._openai.chunks import write_logprob_columns
from rabbet._openai.values import Json, invalid
from rabbet._server.api import Context, Encoder
from rabbet._server.body import check_limit
from rabbet._server.generation.options import choice_options, completion_options, response_schema
from rabbet._server.openai.choices import ChoicesEncoder
from rabbet._server.settings import MAX_CHOICES

_MAX_PROMPT_CHOICES = 4 * MAX_CHOICES  # clients send prompts in batches of 20
_DEFAULT_MAX_TOKENS = 16  # OpenAI's, for free text


def create(context: Context, body: Json) -> Encoder:
    choices = choice_options(body, _options(body))
    prompts = body["prompt"] if isinstance(body["prompt"], list) else [body["prompt"]]
    if not prompts or not all(isinstance(each, str) for each in prompts):
        raise invalid("prompt", "must be a string or a list of strings")
    check_limit("prompt", len(prompts) * len(choices), _MAX_PROMPT_CHOICES, "choices in all")
    streams = [context.model.stream_completion(prompt, **choice) for prompt in prompts for choice in choices]
    return _TextEncoder(streams, body, context.model_name, [prompt for prompt in prompts for _ in choices])


def _options(body: Json) -> Json:
    if body.get("best_of", 1) not in (1, body.get("n", 1)):
        raise invalid("best_of", "is not supported")
    if body.get("stream_options", {}).get("include_retries"):
        raise invalid("stream_options.include_retries", "is only for chat completions")
    if (logprobs := body.get("logprobs", False)) is not False and body.get("echo"):
        raise invalid("echo", "cannot be used with logprobs: the prompt's tokens have none")
    schema, options = response_schema(body), completion_options(body)
    if not schema and options.get("grammar") is None and options.keys().isdisjoint(("regex", "max_tokens")):
        options["max_tokens"] = _DEFAULT_MAX_TOKENS
    # Whoever calls this route writes the model's markup themselves, as editors do to fill in code.
    return options | {"schema": schema, "logprobs": logprobs, "parse_special": body.get("parse_special", True)}


class _TextEncoder(ChoicesEncoder):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, streams: Sequence[Stream], body: Json, model_name: str, prompts: Sequence[str]) -> None:
        super().__init__(streams, body, model_name, [0])
        self._prompts = prompts  # by choice
        self._written: Counter[int] = Counter()  # characters, by choice

    def whole_choice(self, index: int, reply: Reply) -> Json:
        return self._choice(index, (self._prompts[index] if self.body.get("echo") else "") + reply.text, reply.logprobs)

    def first_choice(self, index: int) -> Json | None:
        return self._choice(index, self._prompts[index], ()) if self.body.get("echo") else None

    def next_choice(self, index: int, event: Event) -> Json | None:
        if not isinstance(event, TextDelta | Finish):
            return None
        return self._choice(index, event.text if isinstance(event, TextDelta) else "", event.logprobs)

    def _choice(self, index: int, text: str, logprobs: Sequence[Logprob]) -> Json:
        if self.body.get("logprobs", False) is False:
            return {"text": text, "logprobs": None}
        offsets = []
        for logprob in logprobs:
            offsets.append(len(self._prompts[index]) + self._written[index])
            self._written[index] += sum(byte & 0xC0 != 0x80 for byte in logprob.bytes)
        return {"text": text, "logprobs": write_logprob_columns(logprobs, offsets)}
