"""`Chat.score`: checks the labels, and turns their log probabilities into shares that sum to one."""

import math
from collections.abc import Iterable

from rabbet._backends.backend import Backend, Turn
from rabbet._core.errors import InvalidRequest

MAX_CHOICES = 1000
SCORING_OPTIONS = ("adapter", "cache_prompt", "template_variables")  # the others shape only what is written


def score_labels(backend: Backend, turn: Turn, choices: Iterable[str]) -> dict[str, float]:
    labels = [] if isinstance(choices, str) or not isinstance(choices, Iterable) else list(choices)
    if not 0 < len(labels) <= MAX_CHOICES or not all(isinstance(label, str) and label for label in labels):
        raise InvalidRequest(f"choices must be a list of 1 to {MAX_CHOICES} strings, none of them empty", "choices")
    if len(set(labels)) < len(labels):
        raise InvalidRequest("choices holds a label twice", "choices")
    if not turn.messages:
        raise InvalidRequest("there is no message to answer", "messages")
    logprobs = backend.score(turn, labels)
    best = max(logprobs)
    weights = [math.exp(logprob - best) for logprob in logprobs]
    return dict(zip(labels, (weight / sum(weights) for weight in weights), strict=True))
