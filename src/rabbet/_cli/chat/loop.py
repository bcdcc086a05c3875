"""Feeds a conversation from a person or from a pipe."""

import sys
from collections.abc import Iterator

from rabbet._cli.chat.commands import obey
from rabbet._cli.chat.conversation import Conversation
from rabbet._cli.chat.editor import Editor, keys_held_back
from rabbet._core.errors import InvalidRequest, RabbetError

_MAX_LINE = 64 << 20


def talk(conversation: Conversation, title: str) -> None:
    screen = conversation.screen
    screen.note(f"{title}. /help lists the commands, and Ctrl-D leaves.")
    editor = Editor(screen.note)
    with keys_held_back():
        while not conversation.over:
            try:
                screen.space()
                _attempt(conversation, editor.read(conversation.status))
            except KeyboardInterrupt:
                continue
            except EOFError:
                return


def follow_script(conversation: Conversation) -> bool:
    """Whether every line went well."""
    failures = 0
    for line in _piped_lines():
        failures += not _attempt(conversation, line)
        if conversation.over:
            break
    return not failures


def _attempt(conversation: Conversation, text: str) -> bool:
    try:
        obey(conversation, text)
    except RabbetError as error:
        conversation.screen.complain(str(error))
        return False
    return True


def _piped_lines() -> Iterator[str]:
    """One at a time, since the writer may be waiting for a reply."""
    while sys.stdin and (line := sys.stdin.buffer.readline(_MAX_LINE + 1)):
        if len(line) > _MAX_LINE:
            raise InvalidRequest(f"a line of standard input is longer than {_MAX_LINE >> 20} MiB")
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError as error:
            raise InvalidRequest(f"standard input is not UTF-8 text ({error.reason}): save it as UTF-8") from error
