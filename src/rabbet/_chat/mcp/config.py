"""The `mcpServers` file that desktop apps and editors share."""

import io
import logging
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rabbet._chat.mcp.address import Command, Url, address_of
from rabbet._chat.mcp.server import TIMEOUT, McpServer, plain_name
from rabbet._core.arguments import check_number
from rabbet._core.errors import InvalidRequest, SchemaError, Unsupported
from rabbet._core.misspellings import closest
from rabbet._schemas.graph.documents import parse_file

_URLS = ("url", "serverUrl", "httpUrl")
_TYPES = ("type", "transport", "transportType")
_INCLUDED, _EXCLUDED = ("includeTools", "tools"), ("excludeTools", "disabledTools")
_KEYS = ("command", "args", "env", "envFile", "cwd", "headers", *_URLS, *_TYPES, *_INCLUDED, *_EXCLUDED)
_SWITCHES = ("disabled", "enabled")
_UNUSED = (
    *("name", "description", "version", "gallery", "fromMarketplace"),
    *("timeout", "autoApprove", "alwaysAllow", "trust", "dev", "watchPaths"),
)
_TRANSPORTS = ("stdio", "local", "http", "streamablehttp", "sse")
_VARIABLE = re.compile(r"\$\{(?:env:)?([^}]*?)(?::-([^}]*))?\}")
_log = logging.getLogger("rabbet.mcp")


def mcp_servers(path: str | os.PathLike[str], *, timeout: float = TIMEOUT) -> list[McpServer]:
    """Starts the servers of an `mcpServers` file. With several, a tool is named `server__tool`.

    The file may be another app's, so an entry that rabbet cannot use is left out with a warning, if it can use another.
    """
    check_number("timeout", timeout, 0.001, 86400)
    file = Path(os.path.expanduser(path))  # noqa: PTH111 - Path's raises for an unknown user
    entries, variables = _entries(file), _editor_variables(file)
    servers, causes = [], []
    for name, entry in entries.items():
        try:
            _check_keys(entry)
            given = {key: _expanded(entry[key], variables) for key in _KEYS if entry.get(key) is not None}
            address = replace(_address(given), name=plain_name(name))
            prefix = f"{address.name}__" if len(entries) > 1 else ""
            servers.append(McpServer(address, _included(given), prefix, timeout, excluded=_names(given, _EXCLUDED)))
        except InvalidRequest as error:
            causes.append(f"the server {name!r:.80}: {error}")
    if not servers:
        raise InvalidRequest(f"{path}: {'; '.join(causes):.2000}", "path")
    for cause in causes:
        _log.warning("Left out %s", cause)
    if any("timeout" in entry for entry in entries.values()):
        _log.warning("The file's timeouts are not used, since apps differ on their unit: each is %g seconds.", timeout)
    return servers


def _entries(path: Path) -> dict[str, dict[str, Any]]:
    try:
        document = parse_file(path)
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}", "path") from error
    except (ValueError, RecursionError, SchemaError) as error:
        raise InvalidRequest(f"{path} {error}", "path") from error
    servers = document.get("mcpServers", document.get("servers")) if isinstance(document, dict) else None
    if not isinstance(servers, dict) or not all(isinstance(entry, dict) for entry in servers.values()):
        raise InvalidRequest(f'{path} must have the form {{"mcpServers": {{"NAME": {{"command": ...}}}}}}', "path")
    if not (enabled := {str(name): entry for name, entry in servers.items() if not _is_off(entry)}):
        raise InvalidRequest(f"{path} has no server that is enabled", "path")
    return enabled


def _is_off(entry: dict[str, Any]) -> bool:
    return entry.get("disabled") is True or entry.get("enabled") is False


def _check_keys(entry: dict[str, Any]) -> None:
    """A key of another app's may be a restriction, which must not be lost in silence."""
    for key, value in entry.items():
        if value in (None, "", [], {}) or (key, value) == ("sandboxEnabled", False):
            continue
        if key not in (*_KEYS, *_SWITCHES, *_UNUSED):
            meant = closest(str(key), (*_KEYS, *_SWITCHES))
            raise InvalidRequest(f"{key!r:.40} is not supported{f': did you mean {meant}?' if meant else ''}")
        if key in _SWITCHES and not isinstance(value, bool):
            raise InvalidRequest(f"{key} must be true or false")


def _address(given: dict[str, Any]) -> Command | Url:
    transport = _transport(given)
    if len(sources := [key for key in ("command", *_URLS) if given.get(key)]) != 1:
        raise InvalidRequest("it needs either a command or a url")
    if not isinstance(source := given[sources[0]], str) or not isinstance(args := given.get("args", []), list):
        raise InvalidRequest(f"{sources[0]} must be a string, and any args a list")
    env = given.get("env")
    if sources == ["command"]:
        # Without `args`, some apps take a whole command line.
        source = source if "args" not in given and not shutil.which(source) else [source, *args]
    elif args or "://" not in source:
        raise InvalidRequest("a url begins with http:// or https://, and takes no args")
    else:
        env = None  # some apps' examples have one, which reaches no server
    if given.get("envFile") and isinstance(env, dict | None):
        env = _read_env(str(given["envFile"])) | (env or {})
    address = address_of(source, env, given.get("cwd") or None, given.get("headers"))
    return replace(address, sse=transport == "sse") if isinstance(address, Url) and transport else address


def _transport(given: dict[str, Any]) -> str | None:
    if (value := next(filter(None, map(given.get, _TYPES)), None)) is None:
        return None
    if (name := re.sub("[-_]", "", str(value)).lower()) not in _TRANSPORTS:
        shown = f" {value!r:.40}" if isinstance(value, str) else ""  # an object may hold keys
        raise InvalidRequest(f"the transport{shown} is not supported, only stdio, http and sse")
    return name


def _read_env(name: str) -> dict[str, str]:
    try:
        from dotenv import dotenv_values
    except ImportError as error:
        raise Unsupported("envFile needs `pip install python-dotenv`, or rabbet's extra `mcp`") from error
    try:
        text = Path(os.path.expanduser(name)).read_text("utf-8-sig")  # noqa: PTH111
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", "save it as UTF-8")
        raise InvalidRequest(f"cannot read the envFile {name!r:.200}: {cause}") from None
    values = dotenv_values(stream=io.StringIO(text), interpolate=False)
    return {key: value for key, value in values.items() if value is not None}


def _included(given: dict[str, Any]) -> list[str] | None:
    names = _names(given, _INCLUDED)
    return names if given.keys() & _INCLUDED and names != ["*"] else None


def _names(given: dict[str, Any], keys: tuple[str, ...]) -> list[str]:
    lists = [given.get(key, []) for key in keys]
    if not all(isinstance(names, list) and all(isinstance(name, str) for name in names) for names in lists):
        raise InvalidRequest(f"{' or '.join(keys)} must be a list of the names of tools")
    return [name for names in lists for name in names]


def _editor_variables(file: Path) -> dict[str, str]:
    """Those of VS Code and Cursor. The file in the home folder's `.cursor` is for every project."""
    folder, home = file.absolute().parent, os.path.expanduser("~")  # noqa: PTH111
    is_in_project = folder.name in (".vscode", ".cursor") and folder.parent != Path(home)
    workspace = folder.parent if is_in_project else Path.cwd()
    return {
        "workspaceFolder": str(workspace),
        "workspaceFolderBasename": workspace.name,
        "userHome": home,
        "pathSeparator": os.sep,
        "/": os.sep,
    }


def _expanded(value: Any, variables: Mapping[str, str]) -> Any:
    """With `${NAME}` filled in. A number or a switch is often written without quotes, and null leaves a name unset."""
    match value:
        case dict():
            return {key: _expanded(each, variables) for key, each in value.items() if each is not None}
        case list():
            return [_expanded(each, variables) for each in value]
        case str():
            return _VARIABLE.sub(partial(_variable, variables), value)
        case int() | float():
            return str(value).lower()
    return value


def _variable(variables: Mapping[str, str], found: re.Match[str]) -> str:
    name, default = found.groups()
    if name.startswith("input:"):  # VS Code would ask the user for it
        name = "MCP_" + re.sub("[^A-Z0-9]", "_", name.upper())
    if (value := variables.get(name, os.environ.get(name))) is None and default is None:
        raise InvalidRequest(f"{found[0]!r:.80} needs the environment variable {name!r:.80}, which is not set")
    return value or default or ""
