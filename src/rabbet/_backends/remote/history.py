"""A turn's messages, as one server takes them."""

from dataclasses import replace

from rabbet._backends.backend import Turn
from rabbet._backends.remote.errors import Json
from rabbet._backends.remote.profiles import Profile
from rabbet._core.messages import Channel, Message, ToolCall
from rabbet._openai.messages import to_openai


def spell_messages(turn: Turn, profile: Profile) -> list[Json]:
    messages = [_with_shown_calls(message.with_preamble()) for message in turn.messages]
    if "channels" in profile.fields:
        return [to_openai(message) for message in messages]
    return [_spell(_with_channels(message, turn.channels), profile) for message in messages]


def _with_shown_calls(message: Message) -> Message:
    """Servers refuse a history whose arguments do not parse."""
    calls = (ToolCall(call.id, call.name, call.shown_arguments) for call in message.tool_calls)
    return replace(message, tool_calls=tuple(calls))


def _with_channels(message: Message, channels: tuple[Channel, ...]) -> Message:
    """Those that later prompts show go back into the text."""
    shown = [channel for channel in channels if channel.in_prompt and message.channels.get(channel.name)]
    written = "".join(channel.opener + message.channels[channel.name] + channel.closer for channel in shown)
    rest = {name: text for name, text in message.channels.items() if all(name != channel.name for channel in shown)}
    return replace(message, preamble=written, channels=rest).with_preamble() if shown else message


def _spell(message: Message, profile: Profile) -> Json:
    spelled = to_openai(replace(message, channels={}))
    if message.role == "developer":  # few templates know the role
        spelled["role"] = "system"
    if message.reasoning and profile.reasoning_key:
        spelled[profile.reasoning_key] = message.reasoning
    return spelled
