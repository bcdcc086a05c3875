"""The grammar of a turn, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Sequence

from rabbet._errors import InvalidRequest
from rabbet._messages import Channel
from rabbet._prompt import Piece
from rabbet._schemas.schema import Schema
from rabbet._vocabulary import Vocabulary

_JSON_START = re.compile(r'\[*(\]|$|["\d-]|\{(["}]|$)|true|false|null)')


def turn_grammar(vocabulary: Vocabulary, schema: Schema, channels: Sequence[Channel]) -> str:
    """Each channel at most once, in the order declared, and then the answer."""
    if clash := next((channel for channel in channels if _JSON_START.match(channel.opener)), None):
        raise InvalidRequest(f"the opener of channel {clash.name!r} could be the start of the JSON answer", "channels")
    names = [f"channel_{index}" for index in range(len(channels))]
    rules = [f"start: {''.join(f'{name}? ' for name in names)}answer", f"answer: {schema._rule}", "ANY: /(?s:.*)/"]
    for name, channel in zip(names, channels, strict=True):
        rules += _channel_rules(name, vocabulary.parse(channel.opener), vocabulary.parse(channel.closer))
    return "\n".join(rules)


def _channel_rules(name: str, opener: Sequence[Piece], closer: Sequence[Piece]) -> list[str]:
    # Text that begins the closer must be in one lexeme with the body, which would otherwise swallow it.
    lead, rest = (closer[:1], closer[1:]) if isinstance(closer[0], bytes) else ((), closer)
    body = f"{name}_body{'' if rest else '[lazy]'}: {name.upper()}"
    return [
        f"{name}: {_literal(opener)} {name}_body {_literal(rest)} /\\n{{1,2}}/?",
        body,
        f"{name.upper()}: ANY {_literal(lead)}",
    ]


def _literal(pieces: Sequence[Piece]) -> str:
    return " ".join(
        json.dumps(p.decode(), ensure_ascii=False) if isinstance(p, bytes) else f"<[{p.id}]>" for p in pieces
    )
