"""Keeps what people and tools wrote from turning into special tokens on its way through a template."""

import secrets
from itertools import pairwise

from rabbet._prompt import Prompt
from rabbet._vocabulary import Vocabulary

# Digits come through every filter unchanged, `tojson` and `upper` included, and no text holds these by chance.
_WEDGE = str(secrets.randbelow(10**30) + 10**30)


def shield(text: str, vocabulary: Vocabulary) -> str:
    """Drives a wedge into each spelling of a special token."""
    cuts = [0, *(start + 1 for start in vocabulary.special_starts(text)), len(text)]
    return _WEDGE.join(text[start:end] for start, end in pairwise(cuts))


def unshield(rendered: str, vocabulary: Vocabulary) -> Prompt:
    """The template's own special tokens become tokens, and then the wedges come out."""
    wedge = _WEDGE.encode()
    return tuple(p.replace(wedge, b"") if isinstance(p, bytes) else p for p in vocabulary.parse(rendered))
