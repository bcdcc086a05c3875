"""`--mcp`: starts the servers, and asks a person before each call."""

import json
import logging
import sys
from contextlib import ExitStack
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.output import create_output

from rabbet._chat.mcp.config import mcp_servers
from rabbet._chat.mcp.server import TIMEOUT, McpServer
from rabbet._cli.chat.conversation import count
from rabbet._cli.chat.screen import Screen
from rabbet._core.errors import BackendError, InvalidRequest
from rabbet._core.messages import ToolCall


def start_servers(path: Path, timeout: float | None, stack: ExitStack, screen: Screen) -> list[McpServer]:
    for name in ("mcp", "client"):  # the package's tracebacks would tear the screen, and the model is told the cause
        logging.getLogger(name).addHandler(logging.NullHandler())
    servers = mcp_servers(path, timeout=TIMEOUT if timeout is None else timeout)
    for server in servers:
        stack.push(server)
    ready: list[McpServer] = []
    for server in servers:
        try:
            screen.note(f"{server.name}: {count(len(server.tool_names), 'tool')}")
            ready.append(server)
        except (BackendError, InvalidRequest) as error:  # such as one that needs a sign-in, in another app's file
            if not ready and server is servers[-1]:
                raise
            server.close()
            screen.error(f"{error}, so it is left out")
    return ready


class Approval:
    """Shows each call in full, and asks whether it may run."""

    def __init__(self, screen: Screen, *, asks: bool) -> None:
        self._screen = screen
        self._asks = asks
        self._always: set[str] = set()

    def __call__(self, call: ToolCall) -> bool | str:
        self._screen.show(f"{call.name} {_visible(json.dumps(call.arguments, ensure_ascii=False))}")
        if not self._asks or call.name in self._always:
            return True
        answer = _ask("Run it? [y]es, [N]o, [a]lways for this tool, or say why not: ")
        if answer.lower() in ("a", "always"):
            self._always.add(call.name)
        if answer.lower() in ("y", "yes", "a", "always"):
            return True
        return answer.lower() not in ("n", "no") and answer


def _visible(text: str) -> str:
    """A character that is invisible, or that turns the text around, could hide what a call does."""
    return "".join(letter if letter.isprintable() else json.dumps(letter)[1:-1] for letter in text)


def _ask(question: str) -> str:
    """What was typed before the question appeared is no answer to it."""
    session: PromptSession[str] = PromptSession(output=create_output(always_prefer_tty=True))
    clear_typeahead(session.input)
    if sys.platform != "win32":
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)
    return session.prompt([("bold ansiyellow", question)]).strip()
