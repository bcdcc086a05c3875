"""What `rabbet serve` serves: one model, several, all that are stored, or scripted ones."""

import json
import re
from collections.abc import Sequence
from importlib import import_module
from itertools import cycle
from pathlib import Path
from typing import Any

import rabbet
from rabbet._cli.flags import LoadFlags, naming_flags
from rabbet._core.errors import InvalidRequest
from rabbet._models.names import is_url, shown_name, split_tag

_NAMED = re.compile(r"(?P<name>[^=]+)=(?P<model>.+)")
_FOR_REQUESTS = 96 << 20  # bytes of --memory: bodies, images, grammars, and the code that is imported for them
_SCRIPT_OPTIONS = ("chat_template", "dialect", "context")


def name_models(arguments: Sequence[str], name: str | None) -> dict[str, str]:
    """Each MODEL or NAME=MODEL, by the name that clients see."""
    if name is not None and not (name.strip() and name.isprintable()):
        raise InvalidRequest("--name must be one line of text")
    if name is not None and len(arguments) != 1:
        raise InvalidRequest("--name is for one model: write NAME=MODEL to name each of several")
    models: dict[str, str] = {}
    for argument in arguments:
        is_path = argument.startswith(("/", "./", "../", "~")) or split_tag(Path(argument))[0].exists()
        named = None if is_path or is_url(argument) else _NAMED.fullmatch(argument)
        model = named["model"] if named else argument
        if is_url(model):
            raise InvalidRequest("serve runs models on this machine and takes no URL: point clients at that server")
        if models.setdefault(shown := name or (named["name"] if named else shown_name(model)), model) != model:
            raise InvalidRequest(f"two models would be called {shown}: write NAME=MODEL to give one another name")
    return models


def open_models(models: dict[str, str], memory: int | None, flags: LoadFlags) -> "rabbet.Model | rabbet.ModelPool":
    with naming_flags(flags.given()):
        if len(models) == 1 and memory is None:
            return rabbet.load(*models.values(), **flags.options())
        options, sources = flags.options(), dict[str, Any](models)
        for name in list(models)[:1]:  # adapters and a draft model are the first model's
            sources[name] = {"model": models[name], "adapters": options.pop("adapters"), "draft": options.pop("draft")}
        pool = rabbet.ModelPool(sources or None, memory=_for_models(memory), **options)
    if not pool.names:
        raise InvalidRequest("there is no model to serve: name one, or get one with `rabbet pull`")
    return pool


def _for_models(memory: int | None) -> int | None:
    """--memory is for the whole process."""
    if memory is None:
        return None
    import psutil

    import_module("rabbet._runtimes.llama_cpp.runtime")  # so that it is counted
    own = psutil.Process().memory_info().rss + _FOR_REQUESTS
    if memory <= own:
        raise InvalidRequest(f"--memory leaves nothing for a model: the server itself needs {own >> 20} MiB")
    return memory - own


def scripted_models(path: Path, flags: LoadFlags) -> "rabbet.ModelPool":
    """Each starts over after its last reply, so that a client's tests can run again."""
    options = {name: flags.options()[name] for name in _SCRIPT_OPTIONS if name in flags.given()}
    if unused := [flag for name, flag in flags.given().items() if name not in _SCRIPT_OPTIONS]:
        raise InvalidRequest(f"{unused[0]} is for a real model, and --script loads none")
    scripts = _read_scripts(path).items()
    return rabbet.ModelPool({name: rabbet.testing.scripted(cycle(replies), **options) for name, replies in scripts})


def _read_scripts(path: Path) -> dict[str, list[str]]:
    try:
        script = json.loads(path.expanduser().read_bytes())
    except OSError as error:
        raise InvalidRequest(f"cannot read the script {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidRequest(f"the script {path} is not UTF-8 text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"the script {path} is not JSON: {error}") from None
    scripts = script if isinstance(script, dict) and script else {"scripted": script}
    for replies in scripts.values():
        if not (replies and isinstance(replies, list) and all(isinstance(reply, str) for reply in replies)):
            shapes = "a list of replies, each a string, or an object with such a list for each model"
            raise InvalidRequest(f"the script {path} must be {shapes}")
    return scripts
