"""A backend without a model, which answers at once with the last message."""

import json

from rabbet._backends.backend import Capabilities
from rabbet._chat.model import Model
from rabbet._core.events import Finish, TextDelta, Usage

SCHEMA = {"type": "object", "properties": {"echo": {"type": "string"}}, "required": ["echo"]}


class Echo:
    """`before` is called with the text and the queue. It may raise, or return True to leave the turn unanswered."""

    def __init__(self, before=lambda text, queue: None, *, name="echo", slots=16):
        self.capabilities = Capabilities(grammar=True, images=True, logprobs=False, slots=slots)
        self.identity = lambda: name
        self._before = before

    def count_tokens(self, turn):
        return sum(len(message.text) for message in turn.messages)

    def start(self, turn, queue):
        text = turn.messages[-1].text
        if not self._before(text, queue):
            answer(queue, json.dumps({"echo": text}) if turn.schema else text)


def answer(queue, text, reason="stop"):
    queue.put(TextDelta(text))
    queue.put(Finish(reason, Usage()))


def echo_model(*arguments, **options):
    return Model(Echo(*arguments, **options))


class Quiet:
    """A job's reporter, which only keeps its notes."""

    def __init__(self):
        self.notes = []
        self.note = self.notes.append

    def update(self, progress):
        pass

    def row_failed(self, row_id, error):
        pass
