"""What a job's answers depend on, besides its rows. It is saved, so that one output never mixes two jobs."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, cast

from rabbet._core.arguments import AnswerArguments, InputType
from rabbet._core.errors import InvalidRequest
from rabbet._core.options import Options
from rabbet._schemas.schema import Schema

FORMAT = 2  # of the saved settings, and of the output's lines
_FIRST_TEMPERATURE = 0.8  # in format 1, of a job that names none
_MAY_CHANGE = ("max_retries", "max_tokens", "cache_salt", "prediction", "truncate")
_NAMES = {
    "schema_code": "version of the schema's code",
    "system": "system message",
    "include_schema_in_prompt": "schema-in-prompt",
    "embed": "--embed",
}


@dataclass(frozen=True, kw_only=True)
class Embedding:
    """The arguments of `model.embed`."""

    input_type: InputType | None = None
    dimensions: int | None = None
    truncate: bool = False


@dataclass(frozen=True, kw_only=True)
class Settings:
    schema: Schema | None = None
    schema_code: str | None = None  # a digest of the Python source that the schema is from
    system: str | None = None
    prompt: str | None = None  # a template
    id_field: str | None = None
    system_field: str | None = None
    quoted: bool | None = None  # whether quotation marks enclose a table's cells
    embedding: Embedding | None = None  # if the rows are embedded, and not answered
    # Like the context, these two may change from run to run.
    part_size: int | None = None
    skip_scans: bool = False
    options: AnswerArguments = field(default_factory=lambda: AnswerArguments())

    @property
    def structured(self) -> bool:
        return self.schema is not None or any(self.options.get(name) is not None for name in ("regex", "grammar"))

    def __post_init__(self) -> None:
        if self.embedding and self.skip_scans:
            raise InvalidRequest("--skip-scans is for replies: with --embed, a document that has scans fails")
        if self.embedding and (given := replace(self, embedding=None, prompt=None, id_field=None).given()):
            raise InvalidRequest(f"with --embed no reply is written: give no {' and no '.join(given)}")

    def fingerprint(self) -> dict[str, Any]:
        """Leaves out what changes no answer, or only turns a failure into one, so that a retry may change it."""
        return {name: value for name, value in self._given().items() if name not in _MAY_CHANGE}

    def given(self) -> list[str]:
        return [_display_name(name) for name in self._given()]

    def _given(self) -> dict[str, Any]:
        """Sampling options come last, since a job's id depends on the order."""
        options, schema = Options.of(self.options), self.schema and self.schema.compiled.json
        settings = {"schema": schema, "system": self.system, "prompt": self.prompt, "id": self.id_field}
        settings |= {"system_field": self.system_field, "schema_code": self.schema_code}
        if self.embedding:
            settings |= {"embed": True} | {name: value or None for name, value in vars(self.embedding).items()}
        settings |= options.model_dump(exclude_defaults=True, exclude=set(options.sampling)) | options.sampling
        return {name: value for name, value in settings.items() if value is not None}


@dataclass(frozen=True)
class SavedJob:
    settings: dict[str, Any]
    model: str
    now: datetime  # the date that templates show, on every run
    job: str  # an id, which each line carries, since people move and join outputs
    implied: dict[str, Any] = field(default_factory=dict)  # options that it has, whether or not they are given
    version: int = FORMAT

    @classmethod
    def create(cls, settings: Settings, model: str) -> "SavedJob":
        """Equal settings give the same id, so that a job can be run in parts whose outputs are then joined."""
        fingerprint = settings.fingerprint()
        # Without a temperature, the id must not be that of a job of format 1, which then samples.
        hashed = fingerprint | {"temperature": fingerprint.get("temperature")}
        job = hashlib.blake2b(json.dumps([hashed, model]).encode(), digest_size=4).hexdigest()
        return cls(fingerprint, model, datetime.now(), job)

    def serialize(self) -> bytes:
        record = {"settings": self.settings, "model": self.model, "now": self.now.isoformat(), "job": self.job}
        return json.dumps({"rabbet_batch": FORMAT, **record}, indent=2).encode() + b"\n"

    def resumed(self, settings: Settings) -> Settings:
        given = {name: value for name, value in settings.options.items() if value is not None}
        return replace(settings, options=cast("AnswerArguments", self.implied | given))

    def changes(self, settings: Settings) -> list[str]:
        """Compared as text, since the order of a schema's properties is the order in which they are answered."""
        old, new = self.settings | self.implied, self.resumed(settings).fingerprint()
        if self.version == 1 and "id" not in old and new.get("id") == "":  # it numbered rows that have an "ID"
            del new["id"]
        names = (name for name in old | new if name not in _MAY_CHANGE)
        changed = [name for name in names if json.dumps(old.get(name)) != json.dumps(new.get(name))]
        return list(map(_display_name, changed))


def read_saved(path: Path) -> SavedJob:
    try:
        record = json.loads(path.read_bytes())
        if (version := record["rabbet_batch"]) <= FORMAT:
            now = datetime.fromisoformat(record["now"])
            settings = dict(record["settings"])
            implied = {"temperature": _FIRST_TEMPERATURE} if version == 1 and "temperature" not in settings else {}
            return SavedJob(settings, record["model"], now, record["job"], implied, version)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InvalidRequest(f"{path} is damaged ({type(error).__name__}: {error}), so its job cannot go on") from error
    raise InvalidRequest(f"{path} has format {version}, which needs a newer rabbet than this one")


def _display_name(name: str) -> str:
    return _NAMES.get(name, name.replace("_", "-"))
