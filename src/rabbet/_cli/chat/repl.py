"""The chat's loop, which reads lines from a person at a terminal, or from a pipe."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter, WordCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from rabbet._cli import terminal
from rabbet._cli.chat.commands import COMMANDS, SETTABLE, handle_line
from rabbet._cli.chat.conversation import Conversation
from rabbet._core.errors import InvalidRequest, RabbetError


def run_interactive(conversation: Conversation, title: str) -> None:
    screen = conversation.screen
    screen.note(f"{title}. /help lists the commands, and Ctrl-D leaves.")
    editor = _editor(screen.note)
    with _echo_off(), suppress(EOFError):  # Ctrl-D or /quit
        while True:
            with suppress(KeyboardInterrupt):
                screen.blank_line()
                status = conversation.status and f"[{conversation.status}] "
                _try_line(conversation, editor.prompt([("ansiyellow", status), ("bold ansicyan", "> ")]))


def run_piped(conversation: Conversation) -> bool:
    """Whether every line went well."""
    failures = 0
    with suppress(EOFError):  # /quit
        for line in _piped_lines():
            failures += not _try_line(conversation, line)
    return not failures


def _try_line(conversation: Conversation, text: str) -> bool:
    try:
        handle_line(conversation, text)
    except RabbetError as error:
        conversation.screen.error(str(error))
        return False
    return True


def _piped_lines() -> Iterator[str]:
    """One at a time, since the writer may be waiting for a reply."""
    while sys.stdin and (line := sys.stdin.buffer.readline(terminal.MAX_PIPED + 1)):
        if len(line) > terminal.MAX_PIPED:
            raise InvalidRequest(f"a line of standard input is longer than {terminal.MAX_PIPED >> 20} MiB")
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError as error:
            raise InvalidRequest(terminal.NOT_UTF8) from error


def _editor(note: Callable[[str], None]) -> PromptSession[str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    return PromptSession(
        history=_open_history(note),
        completer=CommandCompleter(),
        complete_while_typing=False,  # or room for its menu would push every reply up the screen
        key_bindings=keys,
        prompt_continuation=lambda width, *_: " " * width,
        enable_suspend=True,
        output=create_output(always_prefer_tty=True),
    )


class CommandCompleter(Completer):
    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        name, space, argument = document.text_before_cursor.partition(" ")
        if space and name == "/set" and " " not in argument:
            yield from WordCompleter(SETTABLE).get_completions(Document(argument), complete_event)
        elif space and name in COMMANDS and "FILE" in COMMANDS[name].argument:
            yield from PathCompleter(expanduser=True).get_completions(Document(argument.lstrip()), complete_event)
        elif name and not space:
            for candidate, command in COMMANDS.items():
                if candidate.startswith(name):
                    yield Completion(candidate, -len(name), display_meta=command.summary)


@contextmanager
def _echo_off() -> Iterator[None]:
    """Keys pressed during a reply wait for the editor, unseen: their echo would move the cursor under the reply."""
    if sys.platform == "win32":
        yield
        return
    import termios

    usual, quiet = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    quiet[3] = quiet[3] & ~(termios.ECHO | termios.ICANON) | termios.NOFLSH
    termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)


class _HistoryFile(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # a full disk must not end the chat; the line is still in memory
            super().store_string(string)


def _open_history(note: Callable[[str], None]) -> History:
    path = Path(os.environ.get("RABBET_HOME") or platformdirs.user_state_dir("rabbet")).expanduser() / "chat-history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    except OSError as error:
        note(f"What you type is not kept for next time: cannot write {path}: {error.strerror}")
        return InMemoryHistory()
    return _HistoryFile(path)
