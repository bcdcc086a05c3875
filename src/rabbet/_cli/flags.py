"""The flags that several commands share, in groups.

They are written out, since importing the options' Pydantic models would slow `--help` down. Those models check every
value, and a test compares the flags with their fields.
"""

import inspect
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, cast

import typer

import rabbet
from rabbet._cli.adapters import adapters_to_load, named_adapters
from rabbet._core.arguments import AnswerArguments, CacheType, Fallback, check_count
from rabbet._core.errors import InvalidRequest
from rabbet._documents.split import MIN_PART

Command = Callable[..., None]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
_Adapters = Annotated[
    list[str] | None,
    typer.Option(metavar="[NAME=]PATH", help="A LoRA adapter: a GGUF, or a PEFT folder or repository."),
]

_LOCAL_MODEL = "A GGUF file, a hub repository[:QUANT], a safetensors folder or a name that `list` shows"


def as_text(value: str | list[str] | None) -> str | list[str] | None:
    """For an argument that a model reads. Bytes that the locale could not decode would reach it as question marks."""
    if isinstance(value, list):
        return [str(as_text(each)) for each in value]
    try:
        return value and value.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise typer.BadParameter("it is not UTF-8") from None


def expand_flags(*, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Typer has no groups of flags, so it is shown the fields of each parameter that is a dataclass."""

    def decorate(command: Command) -> Command:
        declared = inspect.signature(command).parameters
        groups: dict[str, Any] = {name: p.annotation for name, p in declared.items() if is_dataclass(p.annotation)}
        fields = {
            name: [field for field in inspect.signature(group).parameters.values() if field.name not in without]
            for name, group in groups.items()
        }

        @wraps(command, assigned=("__name__", "__doc__"))
        def expanded(**arguments: Any) -> None:
            made = {name: groups[name](**{each.name: arguments[each.name] for each in fields[name]}) for name in groups}
            command(**{name: made[name] if name in made else arguments[name] for name in declared})

        # Two groups may share a flag.
        flat = [*{field.name: field for name, each in declared.items() for field in fields.get(name, [each])}.values()]
        flat.sort(key=lambda field: field.name != "model")  # the first argument
        expanded.__signature__ = inspect.Signature([f.replace(kind=f.KEYWORD_ONLY) for f in flat])  # type: ignore[attr-defined]
        return expanded

    return decorate


def parse_size(text: str) -> int:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])i?)?B?", text, re.IGNORECASE)):
        raise typer.BadParameter("write a size such as 512M or 2G")
    return int(float(found[1]) * (1 << 10 * " KMGT".index((found[2] or " ").upper())))


@dataclass(frozen=True, repr=False, kw_only=True)  # a URL or a key may be a secret
class LoadFlags:
    context: Annotated[int | None, typer.Option(help="Tokens in one conversation. Default: what fits.")] = None
    chat_template: Annotated[Path | None, typer.Option(help="A template to use instead of the model's own.")] = None
    dialect: Annotated[Path | None, typer.Option(help="The model's syntax for reasoning and calls, as JSON.")] = None
    projector: Annotated[Path | None, typer.Option(help="The GGUF that lets the model see images.")] = None
    adapter: _Adapters = None
    draft: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="A much smaller model to draft tokens, or mtp for its own head."),
    ] = None
    threads: Annotated[int | None, typer.Option(help="Default: the cores that this process may use.")] = None
    gpu_layers: Annotated[int | None, typer.Option(help="Layers on the GPU, -1 for all. Default: what fits.")] = None
    cache_type: Annotated[CacheType | None, typer.Option(help="The precision of the attention cache.")] = None
    cache_memory: Annotated[
        int | None, typer.Option(parser=parse_size, metavar="SIZE", help="Cache for all conversations, such as 2G.")
    ] = None

    def __post_init__(self) -> None:
        """Checked here, since `bench` and `eval` download before they load."""
        from rabbet._core.options import LoadOptions

        with naming_flags(_given_flags(self)):
            LoadOptions.among(vars(self))

    def options(self) -> dict[str, Any]:
        """For `rabbet.load`."""
        options = {name: value for name, value in vars(self).items() if name not in ("model", "capability", "adapter")}
        return options | {"adapters": adapters_to_load(self.adapter, vars(self).get("model"))}

    def given(self) -> dict[str, str]:
        """The flags that have a value, by the name of their option."""
        return {"adapters" if name == "adapter" else name: flag for name, flag in _given_flags(self).items()}


@dataclass(frozen=True, repr=False)
class LocalModelFlags(LoadFlags):
    model: Annotated[str, typer.Argument(help=f"{_LOCAL_MODEL}.")]

    def load(self) -> "rabbet.Model":
        capabilities = dict(map(_parse_capability, vars(self).get("capability") or ()))
        flags = {"capabilities": "--capability"} | {name: f"--capability {name}" for name in capabilities}
        with naming_flags(flags | self.given()):
            return rabbet.load(self.model, capabilities=capabilities or None, **self.options())

    def command_line(self) -> list[str]:
        return [self.model, *(f"{flag}={vars(self)[name]}" for name, flag in _given_flags(self).items())]


@dataclass(frozen=True, repr=False)
class ModelFlags(LocalModelFlags):
    model: Annotated[str, typer.Argument(help=f"{_LOCAL_MODEL}; or a server's URL.")]
    name: Annotated[str | None, typer.Option(help="With a URL: the model, if the server has several.")] = None
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="With a URL: its key. Default: $RABBET_REMOTE_API_KEY.")
    ] = None
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="With a URL: how long it may be silent. Default: 600.")
    ] = None
    capability: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="With a URL: overrides what it can do, as in grammar=no. Repeatable."),
    ] = None


@dataclass(frozen=True)
class ChatFlags:
    """Each field but `schema` and `system` has the name of an option."""

    schema: Annotated[Path | None, typer.Option(help="A JSON Schema that the reply must fit, or FILE.py:Class.")] = None
    include_schema_in_prompt: Annotated[
        bool, typer.Option("--schema-in-prompt/--no-schema-in-prompt", help="Show the model the schema.")
    ] = True
    system: Annotated[str | None, typer.Option(callback=as_text, help="The system message.")] = None
    temperature: Annotated[
        float | None,
        typer.Option(
            help="0 picks the likeliest token. Default: 0 for structured answers and rows, or else the model's own."
        ),
    ] = None
    max_tokens: Annotated[int | None, typer.Option(help="The longest reply.")] = None
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None
    adapter: _Adapters = None

    def validate(self) -> "tuple[rabbet.Schema | None, AnswerArguments]":
        """The schema and the options, checked now rather than after a long download."""
        from rabbet._cli.python_schema import read_schema
        from rabbet._core.options import Options
        from rabbet._schemas.schema import compile_schema

        schema, arguments = compile_schema(self.schema and read_schema(self.schema)), self.arguments()
        with naming_flags(_given_flags(self) | {"thinking": "--thinking-budget"}):
            Options.of(arguments).check_constraint(has_schema=schema is not None)
        return schema, cast(AnswerArguments, arguments)

    def arguments(self) -> dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if name not in ("schema", "system")}
        return given | {"adapter": next(iter(named_adapters(self.adapter)), None)}


@dataclass(frozen=True)
class AnswerFlags(ChatFlags):
    regex: Annotated[
        str | None, typer.Option(callback=as_text, help="A regular expression that the whole reply must match.")
    ] = None
    grammar: Annotated[Path | None, typer.Option(help="A GBNF file that the reply must fit.")] = None
    close_on_length: Annotated[bool, typer.Option(help="End the value validly within --max-tokens.")] = False
    max_retries: Annotated[int, typer.Option(metavar="N", help="How often an invalid reply is asked for again.")] = 3
    fallback: Annotated[Fallback, typer.Option(help="What follows an invalid reply.")] = "retry"
    thinking: Annotated[bool | None, typer.Option(help="Let the model reason. Default: as its template has it.")] = None
    thinking_budget: Annotated[int | None, typer.Option(metavar="N", help="The most tokens of reasoning.")] = None

    def arguments(self) -> dict[str, Any]:
        if len(self.adapter or ()) > 1:
            raise InvalidRequest("one adapter writes all of the replies: give --adapter once")
        arguments = super().arguments() | {"grammar": self.grammar and _read_grammar(self.grammar)}
        if (budget := arguments.pop("thinking_budget")) is None:
            return arguments
        if self.thinking is False:
            raise InvalidRequest("--no-thinking leaves nothing for --thinking-budget to limit: give one of them")
        return arguments | {"thinking": budget}


@dataclass(frozen=True)
class InputFlags:
    id_field: Annotated[
        str | None, typer.Option("--id", metavar="NAME", help="The field that has the ids, '' for none. Default: id.")
    ] = None
    system_field: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The field with a row's system message, '' for none. Default: system."),
    ] = None
    quoted: Annotated[
        bool | None, typer.Option(help="Whether quotation marks enclose a table's cells. Default: as the file shows.")
    ] = None


@dataclass(frozen=True)
class DocumentFlags:
    part_size: Annotated[
        int | None, typer.Option(metavar="N", help="The most characters of a document at a time. Default: what fits.")
    ] = None
    skip_scans: Annotated[bool, typer.Option("--skip-scans", help="Leave out a PDF's pages that have no text.")] = False

    def validate(self, *, has_schema: bool) -> None:
        check_count("--part-size", self.part_size, MIN_PART)
        if self.part_size and not has_schema:
            raise InvalidRequest("--part-size needs a --schema, by which the parts' answers are merged")


def _given_flags(group: object) -> dict[str, str]:
    """The flags that have a value, by the name of their field."""
    given = (name for name, value in vars(group).items() if value is not None and name != "model")
    return {name: f"--{name.replace('_', '-')}" for name in given}


@contextmanager
def naming_flags(flags: Mapping[str, str]) -> Iterator[None]:
    """The library's errors name an option, but the user wrote a flag."""
    try:
        yield
    except InvalidRequest as error:
        if error.field is None or error.field not in flags:
            raise
        flag, cause = flags[error.field], str(error).removeprefix(f"{error.field} ")
        raise InvalidRequest(f"{flag}: {cause}" if cause == str(error) else f"{flag} {cause}", error.field) from error


def _parse_capability(text: str) -> tuple[str, object]:
    name, _, value = text.partition("=")
    with suppress(ValueError):
        return name, json.loads({"yes": "true", "no": "false"}.get(value, value))
    return name, value


def _read_grammar(path: Path) -> str:
    try:
        return path.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidRequest(f"cannot read the grammar {path}: {error.strerror}", "grammar") from error
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"the grammar {path} is not UTF-8 text: save it as UTF-8", "grammar") from error
