"""rabbet's own fields in a response, for what an API's shapes have no place for. Empty ones are left out."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from rabbet._chat.reply import Reply
from rabbet._core.messages import Source, ToolCall
from rabbet._openai.values import Json, without_empty

Positions = Sequence[int]  # for each of the chat's messages, its index in the request


def reply_extras(reply: Reply, positions: Positions) -> Json:
    dropped = reply.dropped and {"messages": len(reply.dropped.messages), "tokens": reply.dropped.tokens}
    extras = {
        "relaxed": reply.relaxed,
        "closed": reply.closed,
        "overruled": reply.overruled,
        "sources": _sources(reply.sources, positions),
        "confidence": reply.confidence,
        "dropped": dropped,
    }
    return without_empty(extras) | ({"valid": False, "problem": reply.problem} if reply.failed else {})


def call_extras(call: ToolCall, positions: Positions) -> Json:
    return without_empty({"overruled": call.overruled, "sources": _sources(call.sources, positions)})


def _sources(sources: Mapping[str, Source], positions: Positions) -> Json:
    return {path: asdict(each) | {"message": positions[each.message]} for path, each in sources.items()}
