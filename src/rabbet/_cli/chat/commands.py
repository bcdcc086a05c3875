"""The commands that begin with a slash."""

import json
import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rabbet._chat.storage import options_from_json
from rabbet._cli.chat.conversation import Conversation, count
from rabbet._cli.python_schema import read_schema
from rabbet._core.errors import InvalidRequest, SchemaError
from rabbet._core.images import read_image
from rabbet._core.misspellings import closest
from rabbet._core.options import Options
from rabbet._schemas.schema import Schema

# One line, and a whole word: `/etc/hosts is empty` and `// a comment` are messages.
_COMMAND = re.compile(r"(/[A-Za-z?]+)(?:[ \t]+(.*))?")
_WORDS = {"on": True, "yes": True, "true": True, "off": False, "no": False, "false": False}
SETTABLE = sorted(Options.model_fields.keys() - {"cache_salt", "validation_context"})
_KEYS = {
    "Alt-Enter": "Start a new line",
    "Up, Ctrl-R": "Bring back or search what you typed",
    "Tab": "Complete a command, an option or a path",
    "Ctrl-C": "Cancel the reply, or clear the line",
}


@dataclass(frozen=True)
class Command:
    run: Callable[[Conversation, str], None]
    summary: str
    argument: str = ""


def handle_line(conversation: Conversation, text: str) -> None:
    if text.startswith("/schema {"):  # pasted JSON may span lines
        _schema(conversation, text.partition(" ")[2])
    elif found := re.fullmatch(r"/system\s+(\S.*)", text.rstrip(), re.DOTALL):  # and so may this
        _system(conversation, found[1])
    elif found := _COMMAND.fullmatch(text.rstrip()):
        name, argument = found[1], found[2] or ""
        if not (command := COMMANDS.get(name)):
            raise InvalidRequest(f"{name:.40} is no command: /help lists them, and a space before it sends it as text")
        if argument and not command.argument:
            raise InvalidRequest(f"{name} takes nothing after it")
        command.run(conversation, argument)
    elif text.strip():
        conversation.send(text)


def _help(conversation: Conversation, _: str) -> None:
    commands = {f"{name} {command.argument}": command.summary for name, command in COMMANDS.items()}
    conversation.screen.table(commands | _KEYS)


def _save(conversation: Conversation, argument: str) -> None:
    if not (path := _path(argument) if argument else conversation.file):
        raise InvalidRequest("/save needs the name of a file")
    conversation.chat.save(path)
    conversation.file = path
    conversation.screen.note(f"Saved {count(len(conversation.chat.messages), 'message')} to {path}.")


def _load(conversation: Conversation, argument: str) -> None:
    if not argument:
        raise InvalidRequest("/load needs the name of a file")
    conversation.load(_path(argument))
    messages = conversation.chat.messages
    conversation.screen.replay(messages[-2:])
    conversation.screen.note(f"Loaded {count(len(messages), 'message')} from {conversation.file}.")


def _undo(conversation: Conversation, _: str) -> None:
    if not (removed := conversation.chat.undo()):
        raise InvalidRequest("there is nothing to undo")
    text = removed[0].text
    conversation.screen.note(f'Took back "{text:.50}{"…" if len(text) > 50 else ""}" and its reply.')


def _reset(conversation: Conversation, _: str) -> None:
    conversation.chat.reset()
    conversation.images, conversation.unanswered, conversation.file = [], None, None
    conversation.screen.note("The chat starts afresh.")


def _image(conversation: Conversation, argument: str) -> None:
    conversation.images = [*conversation.images, read_image(_path(argument))] if argument else []
    conversation.screen.note(f"The next message has {count(len(conversation.images), 'image')}.")


def _schema(conversation: Conversation, argument: str) -> None:
    source = _json(argument) if argument.startswith("{") else _path(argument)
    conversation.schema = (read_schema(source) if isinstance(source, Path) else Schema(source)) if argument else None
    conversation.screen.note("Replies now fit the schema." if argument else "Replies are free text.")


def _system(conversation: Conversation, argument: str) -> None:
    if not argument:
        conversation.screen.show(conversation.chat.system or "There is no system message.")
        return
    conversation.chat.system = None if argument == '""' else argument
    conversation.screen.note(
        "The system message is set." if conversation.chat.system else "The system message is removed."
    )


def _set(conversation: Conversation, argument: str) -> None:
    chat = conversation.chat
    if argument:
        name, *value = re.split(r"\s*=\s*|\s+", argument, maxsplit=1)
        if (name := name.lstrip("-").replace("-", "_")) not in SETTABLE:
            meant = closest(name, SETTABLE)
            hint = f"did you mean {meant}?" if meant else f"there are {', '.join(SETTABLE)}"
            raise InvalidRequest(f"{name:.40} is no option: {hint}")
        chat.options = {**chat.options, name: _option_value(name, "".join(value))}
    shown = (f"{name} {json.dumps(value, ensure_ascii=False)}" for name, value in chat.options.items())
    conversation.screen.show("\n".join(shown) or "No option is set.")


def _option_value(name: str, text: str) -> object:
    """JSON or a word such as `off`, if the option takes that, or else the text as it is. No text is the default."""
    try:
        value = _WORDS[text.lower()] if text.lower() in _WORDS else json.loads(text)
    except (ValueError, RecursionError):
        return text or None
    try:
        Options.of(parsed := options_from_json({name: value}))
    except InvalidRequest:
        with suppress(InvalidRequest):
            Options.of({name: text})
            return text
        raise
    return parsed[name]


def _tools(conversation: Conversation, _: str) -> None:
    tools = conversation.chat.settings.toolbox.current().tools
    for tool in tools:
        conversation.screen.note(f"{tool.name}: {tool.description:.100}".removesuffix(": "))
    if not tools:
        conversation.screen.note("There are no tools: --mcp FILE gives the model some.")


def _quit(conversation: Conversation, _: str) -> None:
    raise EOFError  # as Ctrl-D does


def _path(argument: str) -> Path:
    """As typed, or quoted as terminals do when a file is dropped on them."""
    if "\0" in argument:
        raise InvalidRequest("a file's name cannot hold a NUL character")
    with suppress(ValueError):  # an odd quote is part of the name
        if len(words := shlex.split(argument, posix=os.name == "posix")) == 1:
            argument = words[0].strip('"')
    try:
        return Path(argument).expanduser()
    except RuntimeError as error:
        raise InvalidRequest(f"{argument:.200} names a home folder that does not exist") from error


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SchemaError(f"the schema is not JSON: {error}") from error


COMMANDS = {
    "/help": Command(_help, "List the commands and keys"),
    "/save": Command(_save, "Save the chat; alone, to the same file again", "[FILE]"),
    "/load": Command(_load, "Go on with a saved chat", "FILE"),
    "/undo": Command(_undo, "Take back the last message and its reply"),
    "/retry": Command(lambda conversation, _: conversation.retry(), "Answer the last message again"),
    "/reset": Command(_reset, "Forget all but the system message"),
    "/image": Command(_image, "Attach an image to the next message; alone, remove them", "[FILE]"),
    "/schema": Command(_schema, "Make replies fit a JSON Schema; alone, stop that", "[FILE|JSON]"),
    "/system": Command(_system, 'Set the system message; alone, show it; with "", remove it', "[TEXT]"),
    "/set": Command(_set, "Set an option; with no value, unset it; alone, list those set", "[NAME [VALUE]]"),
    "/tools": Command(_tools, "List the tools that the model may call"),
    "/exit": Command(_quit, "Leave, as Ctrl-D does"),
    "/quit": Command(_quit, "The same"),
}
