"""The retry policy: the turn that each attempt is given, and whether another follows one that failed."""

from collections.abc import Sequence
from dataclasses import replace

from rabbet._backends.backend import Capabilities, RawText, Turn
from rabbet._chat.tools import result_of
from rabbet._chat.validation import Validation
from rabbet._core.errors import InvalidOutput
from rabbet._core.events import Retry
from rabbet._core.messages import Message
from rabbet._core.options import Options
from rabbet._json.extract import is_json
from rabbet._schemas.arguments import arguments_of
from rabbet._schemas.quotes.keyword import has_quotes
from rabbet._schemas.quotes.passages import Passages
from rabbet._schemas.schema import Schema

_SEED_STEP = 0x9E3779B97F4A7C15  # so that a retry is not the first attempt of the next seed either


class RetryPolicy:
    def __init__(self, turn: Turn, capabilities: Capabilities) -> None:
        turn.options.check_constraint(has_schema=turn.schema is not None)
        self._turn = turn
        self._capabilities = capabilities
        self._constrained = not turn.schema or can_enforce(turn.options, capabilities)
        self._failures = 0
        self._would_repeat = False  # whether a greedy attempt is likely to fail as the last one did
        self._corrections: list[Message] = []  # failed attempts, and what the model was told of them
        self.last_error: InvalidOutput | None = None
        self.retries_forbidden = False

    def turn(self, messages: Sequence[Message], options: Options) -> Turn:
        """The next attempt at answering these messages."""
        turn, corrections = self._turn, self._corrections
        if turn.schema or turn.tools:
            turn = replace(turn, passages=Passages([turn.raw.text]) if turn.raw else Passages.of(messages))
        if self._failures and (seed := options.seed) is not None:
            seed = (seed + self._failures * _SEED_STEP) % (1 << 64)
            options = options.replace(seed=seed)
        if self._would_repeat and options.greedy_answer is None:
            options = options.replace(greedy_answer=False)
        unenforced = None if self._constrained else turn.schema
        if unenforced:
            options = options.replace(use_grammar=False, close_on_length=False)
        if turn.raw:
            return replace(turn, options=options, raw=_corrected(turn.raw, unenforced, corrections))
        shown = with_schema_prompt(unenforced, messages) if unenforced else messages
        cut = len(shown) - (shown[-1].role == "assistant")  # an answer that the caller began is begun again
        return replace(turn, options=options, messages=(*shown[:cut], *corrections, *shown[cut:]))

    def give_up_grammar(self) -> bool:
        """Whether a grammar that was refused may be the schema's, and the turn can do without it."""
        if not (self._turn.schema and self._constrained) or self._turn.options.close_on_length:
            return False
        self._constrained = False
        return True

    @property
    def expects_retries(self) -> bool:
        """Whether an attempt could fail by the model's fault, and would be followed by another."""
        if not self._has_attempts_left:
            return False
        if not self._capabilities.exact and (self._turn.is_structured or self._turn.tools):
            return True
        if any(has_quotes(tool.parameters) or tool.grammars for tool in self._turn.tools):
            return True
        strict = (arguments_of(tool).schema for tool in self._turn.tools if tool.strict)
        schema = self._turn.schema
        return not self._constrained or bool(schema and _fallible(schema)) or any(map(_fallible, strict))

    def retry(self, answer: Message, validation: Validation) -> Retry:
        """Raises if no attempt is left."""
        refused = [call.text for call in answer.tool_calls if call.id in validation.refused_calls]
        text = refused[0] if refused else answer.text
        repeated = self.last_error is not None and self.last_error.text == text
        self.last_error = InvalidOutput(validation.problem, text)
        if not self._has_attempts_left:
            raise self.last_error
        self._failures += 1
        if self._turn.options.fallback == "prompt_only" and self._turn.schema and not refused:
            self._constrained = False
            self._would_repeat = is_json(text)  # the grammar let it through, so the model needs none to write it
        else:
            self._would_repeat |= repeated or bool(self._turn.raw and self._turn.raw.parse_special)
            self._corrections += _correction(answer, validation)
            if self._turn.schema and self._was_ignored(answer):
                self._constrained = False
        return Retry(self._failures, validation.problem)

    def accept(self) -> None:
        self._corrections, self.last_error, self._would_repeat = [], None, False

    def _was_ignored(self, answer: Message) -> bool:
        """Some servers take a schema and do nothing with it. Then it must be shown, and the JSON looked for."""
        return not (self._capabilities.exact or self._turn.tools or self._turn.options.stop or is_json(answer.text))

    @property
    def _has_attempts_left(self) -> bool:
        options = self._turn.options
        allowed = {"retry": options.max_retries, "prompt_only": int(self._constrained), "raw": 0}[options.fallback]
        return self._failures < allowed and not self.retries_forbidden


def can_enforce(options: Options, capabilities: Capabilities) -> bool:
    return options.use_grammar and capabilities.grammar


def with_schema_prompt(schema: Schema, messages: Sequence[Message]) -> list[Message]:
    """The schema leads the last user message: earlier turns stay cached, and jobs with other texts share it."""
    shown = list(messages)
    first = next((index for index, message in enumerate(shown) if message.role != "assistant"), 0)
    index = max((index for index, message in enumerate(shown) if message.role == "user"), default=first)
    if shown[index].role == "assistant":
        shown.insert(0, Message("system"))
    shown[index] = replace(shown[index], preamble=schema.compiled.instruction)
    return shown


def _fallible(schema: Schema) -> bool:
    return bool(schema.adapter or schema.compiled.guarded or has_quotes(schema.compiled.json))


def _correction(answer: Message, validation: Validation) -> list[Message]:
    if not validation.refused_calls:
        refusal = f"That was refused, because {validation.problem.rstrip('.')}."
        again = Message("user", f"{refusal} Answer again, with the corrected answer alone.")
        return [replace(answer, tool_calls=()), again]
    causes = (validation.refused_calls.get(call.id, "another call was refused") for call in answer.tool_calls)
    errors = (f"Error: the call was not run, because {cause}. Make it again." for cause in causes)
    return [answer, *map(result_of, answer.tool_calls, errors)]


def _corrected(raw: RawText, unenforced: Schema | None, corrections: list[Message]) -> RawText:
    if raw.parse_special:  # whatever was added would be taken for the caller's own markup
        return raw
    instruction = unenforced.compiled.instruction if unenforced else ""
    return replace(raw, text=instruction + raw.text + "".join(f"{message.text}\n\n" for message in corrections))
