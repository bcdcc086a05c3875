"""The `mcpServers` file that desktop apps and editors share."""

import logging
import os
import re
import shutil
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from rabbet._chat.mcp.address import Command, Url, address_of
from rabbet._chat.mcp.server import TIMEOUT, McpServer, plain_name
from rabbet._core.errors import InvalidRequest, SchemaError
from rabbet._core.misspellings import closest
from rabbet._schemas.graph.documents import parse_file

_URLS = ("url", "serverUrl", "httpUrl")
_KEYS = ("command", "args", "env", "cwd", "headers", "type", "transport", "transportType", "includeTools", *_URLS)
_HARMLESS = ("disabled", "description", "name", "timeout", "autoApprove", "alwaysAllow", "trust")
_TRANSPORTS = ("stdio", "local", "http", "streamablehttp")
_VARIABLE = re.compile(r"\$\{(?:env:)?([^}]*?)(?::-([^}]*))?\}")
_log = logging.getLogger("rabbet.mcp")


def mcp_servers(path: str | os.PathLike[str], *, timeout: float = TIMEOUT) -> list[McpServer]:
    """Starts the servers of an `mcpServers` file. With several, a tool is named `server__tool`."""
    entries = _entries(Path(os.path.expanduser(path)))  # noqa: PTH111 - Path's raises for an unknown user
    read = {}
    for name, entry in entries.items():  # all, before any is started
        try:
            read[name] = _server(entry)
        except InvalidRequest as error:
            raise InvalidRequest(f"{path}: the server {name!r:.80}: {error}", "path") from None
        if "timeout" in entry:
            _log.warning("The timeout of the server %.80r is not used, since apps differ on its unit.", name)
    prefix = "{}__" if len(entries) > 1 else ""
    return [
        McpServer(replace(address, name=plain_name(name)), only, prefix.format(plain_name(name)), timeout)
        for name, (address, only) in read.items()
    ]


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
    if not (enabled := {str(name): entry for name, entry in servers.items() if not entry.get("disabled")}):
        raise InvalidRequest(f"{path} has no server that is enabled", "path")
    return enabled


def _server(entry: dict[str, Any]) -> tuple[Command | Url, Collection[str] | None]:
    _check_keys(entry)
    given = {key: _expanded(entry[key]) for key in _KEYS if entry.get(key) is not None}
    if len(sources := [key for key in ("command", *_URLS) if key in given]) != 1:
        raise InvalidRequest("it needs either a command or a url")
    if not isinstance(source := given[sources[0]], str) or not isinstance(args := given.get("args", []), list):
        raise InvalidRequest(f"{sources[0]} must be a string, and any args a list")
    if sources == ["command"]:
        # Without `args`, some apps take a whole command line.
        source = source if "args" not in given and not shutil.which(source) else [source, *args]
    elif args or "://" not in source:
        raise InvalidRequest("a url begins with http:// or https://, and takes no args")
    return address_of(source, given.get("env"), given.get("cwd"), given.get("headers")), given.get("includeTools")


def _check_keys(entry: dict[str, Any]) -> None:
    """A key of another app's may be a restriction, which must not be lost in silence."""
    for key, value in entry.items():
        if value in (None, "", [], {}):
            continue
        if key not in (*_KEYS, *_HARMLESS):
            meant = closest(str(key), (*_KEYS, "disabled"))
            raise InvalidRequest(f"{key!r:.40} is not supported: {f'did you mean {meant}?' if meant else 'remove it'}")
        if key in ("type", "transport", "transportType") and re.sub("[-_]", "", str(value)).lower() not in _TRANSPORTS:
            raise InvalidRequest(f"the transport {value!r:.40} is not supported, only stdio and (streamable) http")


def _expanded(value: Any) -> Any:
    """With `${NAME}` filled in from the environment. A port or a switch is often written without quotes."""
    match value:
        case dict():
            return {key: _expanded(each) for key, each in value.items()}
        case list():
            return [*map(_expanded, value)]
        case str():
            return _VARIABLE.sub(_variable, value)
        case int():
            return str(value).lower()
    return value


def _variable(found: re.Match[str]) -> str:
    name, default = found.groups()
    if (value := os.environ.get(name)) is None and default is None:
        raise InvalidRequest(f"it uses the environment variable {name!r:.80}, which is not set")
    return value or default or ""
