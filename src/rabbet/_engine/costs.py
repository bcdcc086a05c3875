"""What forward passes cost on this machine, as multiples of a pass with one token."""

import math
from dataclasses import dataclass

TILE = 4  # kernels work on up to this many tokens at once, so beyond a few the costs repeat with that period
_CLEAR_WIN = 0.97
_AMPLE = 0.8


@dataclass(frozen=True)
class Costs:
    passes: tuple[float, ...]  # of 1, 2, ... tokens, with one row of logits; at least a tile's worth
    token: float  # each token beyond those
    row: float  # each further row of logits

    @classmethod
    def linear(cls, token: float, row: float = 0) -> "Costs":
        return cls(tuple(1 + token * extra for extra in range(TILE)), token, row)

    def of(self, tokens: int) -> float:
        return self._unpadded(self.padded(tokens))

    def is_ample(self, tokens: int) -> bool:
        """Whether a pass of this size goes mostly on its tokens, so that a larger one would save little."""
        return tokens > 0 and tokens * self.token >= _AMPLE * self.of(tokens)

    def padded(self, tokens: int) -> int:
        """The size to make the pass: a kernel can be quicker with whole tiles, even if filler completes the last."""
        whole = TILE * math.ceil(tokens / TILE)
        return whole if self._unpadded(whole) < _CLEAR_WIN * self._unpadded(tokens) else tokens

    def _unpadded(self, tokens: int) -> float:
        beyond = TILE * max(0, math.ceil((tokens - len(self.passes)) / TILE))
        return self.passes[tokens - beyond - 1] + beyond * self.token
