"""The flags that say how a prompt is answered, for `run`, `batch` and `eval`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

import rabbet
from rabbet._core.arguments import AnswerArguments, Fallback

TEMPERATURE_HELP = "0 picks the likeliest token. Default: 0 for structured answers and rows, or else the model's own."


@dataclass(frozen=True)
class Answering:
    schema: Annotated[Path | None, typer.Option(help="A JSON Schema that the reply must fit, as JSON or YAML.")] = None
    schema_in_prompt: Annotated[bool, typer.Option(help="Show the model the schema.")] = True
    regex: Annotated[str | None, typer.Option(help="A regular expression that the whole reply must match.")] = None
    grammar: Annotated[Path | None, typer.Option(help="A GBNF file that the reply must fit.")] = None
    close_on_length: Annotated[bool, typer.Option(help="End the value validly within --max-tokens.")] = False
    max_retries: Annotated[
        int | None, typer.Option(metavar="N", help="How often an invalid reply is asked for again. Default: 3.")
    ] = None
    fallback: Annotated[Fallback, typer.Option(help="What follows an invalid reply.")] = "retry"
    system: Annotated[str | None, typer.Option(help="The system message.")] = None
    temperature: Annotated[float | None, typer.Option(help=TEMPERATURE_HELP)] = None
    max_tokens: Annotated[int | None, typer.Option(help="The longest reply.")] = None
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None
    thinking: Annotated[bool | None, typer.Option(help="Let the model reason. Default: as its template has it.")] = None
    thinking_budget: Annotated[int | None, typer.Option(min=0, metavar="N", help="The most tokens of reasoning.")] = (
        None
    )

    def read(self) -> "tuple[rabbet.Schema | None, AnswerArguments]":
        """The schema and the options, checked now rather than after a long download."""
        from rabbet._schemas.schema import compile_schema

        if self.thinking is False and self.thinking_budget is not None:
            raise rabbet.InvalidRequest("--no-thinking leaves nothing for --thinking-budget to limit: give one of them")
        schema = compile_schema(self.schema)
        options: AnswerArguments = {
            "include_schema_in_prompt": self.schema_in_prompt,
            "regex": self.regex,
            "grammar": None if self.grammar is None else _read_grammar(self.grammar),
            "close_on_length": self.close_on_length,
            "max_retries": self.max_retries,
            "fallback": self.fallback,
            "temperature": self.temperature,
            "max_tokens": self.max_tokens,
            "seed": self.seed,
            "thinking": self.thinking if self.thinking_budget is None else self.thinking_budget,
        }
        from rabbet._core.options import Options

        Options.of(options).check_constraint(has_schema=schema is not None)
        return schema, options


def answers_prompts(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of `Answering` in place of the command's parameter `answering`.

    A flag that the command declares itself is its to handle. With a schema of its own, it takes no other constraint.
    """
    declared = inspect.signature(command).parameters
    left_out = {*declared, *(("regex", "grammar") if "schema" in declared else ())}
    flags = {name: flag for name, flag in inspect.signature(Answering).parameters.items() if name not in left_out}
    own = [parameter for name, parameter in declared.items() if name != "answering"]

    @wraps(command, assigned=("__name__", "__doc__"))
    def with_flags(*leading: Any, **arguments: Any) -> None:
        command(*leading, answering=Answering(**{name: arguments.pop(name) for name in flags}), **arguments)

    with_flags.__signature__ = inspect.Signature([*own, *flags.values()])  # type: ignore[attr-defined]
    return with_flags


def _read_grammar(path: Path) -> str:
    try:
        return path.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise rabbet.InvalidRequest(f"cannot read the grammar {path}: {error.strerror}", "grammar") from error
    except UnicodeDecodeError as error:
        raise rabbet.InvalidRequest(f"the grammar {path} is not UTF-8 text: save it as UTF-8", "grammar") from error
