"""Models without weights, for tests. Only the arithmetic is fake: the engine, masks and parser are the real ones."""

import os
from collections.abc import Iterable

from rabbet._chat.model import Model
from rabbet._dialects.loading import DialectSource, read_dialect
from rabbet._templates.loading import read_templates
from rabbet.testing._logits import noise_logits, scripted_logits
from rabbet.testing._models import CHATML, fake_model
from rabbet.testing._server import serve

__all__ = ["noise", "scripted", "serve"]


def scripted(
    replies: Iterable[str],
    *,
    chat_template: str | os.PathLike[str] | None = None,
    dialect: DialectSource | None = None,
    context: int = 32768,
) -> Model:
    """A model that wants to write these replies, one for each request. A token is a byte or a piece of markup."""
    template = _template(chat_template)
    return fake_model(
        scripted_logits([replies] if isinstance(replies, str) else replies),
        template,
        context=context,
        dialect=None if dialect is None else read_dialect(dialect),
    )


def noise(seed: int = 0, *, chat_template: str | os.PathLike[str] | None = None, context: int = 32768) -> Model:
    """A model that wants to write random bytes."""
    return fake_model(noise_logits(seed), _template(chat_template), context=context)


def _template(source: str | os.PathLike[str] | None) -> str:
    return CHATML if source is None else read_templates(source)[0]
