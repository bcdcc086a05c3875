"""A model for benchmarks of the time outside the model: all but the arithmetic is real, and that is left out."""

import time

from rabbet.testing._models import CHATML, fake_model


class StandIn:
    """`logits` is given the position in the reply."""

    def __init__(self, logits, *, template=CHATML, vocabulary=None, context=1 << 21):
        self.model = fake_model(lambda _: logits, template, context=context, vocabulary=vocabulary)
        self._engine = self.model.backend._engine
        self._runtime = runtime = self._engine.runtime
        self._inside = 0.0
        runtime._forward = self._forward
        for name in ("decode", "rewind", "share", "save", "restore"):
            setattr(runtime, name, self._left_out(getattr(runtime, name)))

    def seconds(self):
        """The CPU time of all threads so far, less the runtime's."""
        self._engine.between_steps(lambda: None)  # offloading goes on after the caller has its reply
        return time.process_time() - self._inside

    def _forward(self, feed):
        self._runtime._slots[feed.slot] += feed.tokens
        logits, reply_start = self._runtime.replies[feed.slot]
        return [logits(feed.position + index + 1 - reply_start) for index in feed.outputs]

    def _left_out(self, method):
        def timed(*arguments, **options):
            began = time.thread_time()
            result = method(*arguments, **options)
            self._inside += time.thread_time() - began
            return result

        return timed
