"""What it takes to hold a text to a compiled schema while it is written."""

from collections.abc import Callable
from functools import cached_property

import jsonschema_rs

from rabbet._constraints.guard import Violation
from rabbet._constraints.matcher import BYTES
from rabbet._schemas import guards
from rabbet._schemas.compiler import Compiled
from rabbet._schemas.completion import Completers
from rabbet._schemas.grammar import answer_rule
from rabbet._schemas.guards.tracker import Tracker
from rabbet._schemas.node import Node
from rabbet._schemas.shapes import Shape


class Decoder:
    """Each part is made when it is first used. `Shape` says what the flags mean."""

    def __init__(
        self,
        root: Node,
        compiled: Compiled,
        validator: Callable[[], jsonschema_rs.Validator],
        *,
        lenient: bool = True,
        generating: bool = True,
    ) -> None:
        self._root, self._validator = root, validator
        self.compiled = compiled
        self.shape = Shape((compiled.rule,), lenient=lenient, generating=generating)

    @cached_property
    def rule(self) -> str:
        return answer_rule(self.shape)

    @cached_property
    def guard(self) -> Tracker:
        return guards.start(self._root, self.compiled.guarded, self.shape)

    @cached_property
    def tagged_guard(self) -> Tracker:
        """For arguments in another notation than JSON."""
        return guards.start(self._root, self.compiled.guarded | self.compiled.counted, self.shape)

    @cached_property
    def completers(self) -> Completers:
        return Completers(self._root, self.rule, self.shape, self.guard, self._validator())

    def accepts(self, text: bytes) -> bool:
        matcher = BYTES.start(f"start: {self.rule}")
        if not (matcher.consume(text) and matcher.accepting):
            return False
        guard = self.guard.feed(text)
        return not isinstance(guard, Violation) and guard.end() is None
