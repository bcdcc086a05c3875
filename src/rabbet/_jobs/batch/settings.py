"""What a job's answers depend on, besides its rows. It is saved, so that one output never mixes two jobs."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, cast

from rabbet._errors import InvalidRequest
from rabbet._options import AnswerArguments, Options
from rabbet._schemas.schema import Schema

FORMAT = 2  # of the saved settings, and of the output's lines
_FIRST_TEMPERATURE = 0.8  # in format 1, of a job that names none
_NAMES = {"system": "system message", "include_schema_in_prompt": "schema-in-prompt"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    schema: Schema | None = None
    system: str | None = None
    prompt: str | None = None  # a template
    id_field: str | None = None
    options: AnswerArguments = field(default_factory=lambda: AnswerArguments())

    @property
    def structured(self) -> bool:
        return self.schema is not None or any(self.options.get(name) is not None for name in ("regex", "grammar"))

    def decisive(self) -> dict[str, Any]:
        """Leaves out what can only turn a failure into an answer, so that a retry may change it."""
        given, defaults = _flat(Options.of(self.options)), _flat(Options())
        harmless = {"max_retries", *(["max_tokens"] if self.structured and not given["close_on_length"] else [])}
        options = {name: value for name, value in given.items() if name not in harmless and value != defaults.get(name)}
        schema = self.schema and self.schema._json
        shaping = {"schema": schema, "system": self.system, "prompt": self.prompt, "id": self.id_field}
        return {name: value for name, value in shaping.items() if value is not None} | options


@dataclass(frozen=True)
class Saved:
    settings: dict[str, Any]
    model: str
    now: datetime  # the date that templates show, on every run
    job: str  # marks each line, since people move and join outputs
    implied: dict[str, Any] = field(default_factory=dict)  # options that it has, whether or not they are given

    @classmethod
    def begun(cls, settings: Settings, model: str) -> "Saved":
        """Equal settings give the same mark, so that a job can be run in parts whose outputs are then joined."""
        decisive = settings.decisive()
        job = hashlib.blake2b(json.dumps([decisive, model]).encode(), digest_size=4).hexdigest()
        return cls(decisive, model, datetime.now(), job)

    def encode(self) -> bytes:
        record = {"settings": self.settings, "model": self.model, "now": self.now.isoformat(), "job": self.job}
        return json.dumps({"rabbet_batch": FORMAT, **record}, indent=2).encode() + b"\n"

    def resumed(self, settings: Settings) -> Settings:
        given = {name: value for name, value in settings.options.items() if value is not None}
        return replace(settings, options=cast("AnswerArguments", self.implied | given))

    def changes(self, settings: Settings) -> list[str]:
        """Compared as text, since the order of a schema's properties is the order in which they are answered."""
        old, new = self.settings | self.implied, self.resumed(settings).decisive()
        changed = [name for name in old | new if json.dumps(old.get(name)) != json.dumps(new.get(name))]
        return [_NAMES.get(name, name.replace("_", "-")) for name in changed]


def read_saved(path: Path) -> Saved:
    try:
        record = json.loads(path.read_bytes())
        if (version := record["rabbet_batch"]) <= FORMAT:
            now = datetime.fromisoformat(record["now"])
            settings = dict(record["settings"])
            implied = {"temperature": _FIRST_TEMPERATURE} if version == 1 and "temperature" not in settings else {}
            return Saved(settings, record["model"], now, record["job"], implied)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InvalidRequest(f"{path} is damaged ({type(error).__name__}: {error}), so its job cannot go on") from error
    raise InvalidRequest(f"{path} has format {version}, which needs a newer rabbet than this one")


def _flat(options: Options) -> dict[str, Any]:
    values = asdict(options)
    sampling: dict[str, Any] = values.pop("sampling")
    return values | sampling
