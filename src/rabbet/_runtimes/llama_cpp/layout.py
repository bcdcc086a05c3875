"""Reads and converts llama.cpp's saved state. Flash attention keeps values by token, and plain by dimension."""

import struct

import numpy as np

from rabbet._core.errors import BackendError
from rabbet._engine.runtime import State

_STREAMS = struct.Struct("=8xI")
_HEAD = struct.Struct("=12xI")  # ends in the number of cells
_CELL = 12  # bytes: a position and one sequence
_LAYERS = struct.Struct("=II8x")  # whether values are by dimension, and how many layers there are
_BY_TOKEN = struct.Struct("=iQ")  # a layer's type, and its bytes for each token
_BY_DIMENSION = struct.Struct("=iII")  # a layer's type, the size of a number, and its numbers for each token


def has_one_stream(empty: State) -> bool:
    """Whether all sequences lie in one pool of cells, by the state of one that has no tokens.

    That begins with the number of pools, or with 0 for recurrent state. DeepSeek V4's begins with a signature.
    """
    return len(empty) >= _STREAMS.size and _STREAMS.unpack_from(empty.data)[0] <= 1


def transposed(state: State) -> State:
    """For one sequence of a model with ordinary attention in every layer, and values of 16 bits."""
    try:
        return _transposed(state)
    except (struct.error, ValueError, OverflowError) as error:
        raise BackendError("this model's state has another layout") from error


def _transposed(state: State) -> State:
    result = state.copy()
    (cells,) = _HEAD.unpack_from(state.data)
    by_dimension, layers = _LAYERS.unpack_from(state.data, place := _HEAD.size + cells * _CELL)
    struct.pack_into("=I", result.data, place, not by_dimension)
    place += _LAYERS.size
    for _ in range(layers):  # the keys, which stay
        place += _BY_TOKEN.size + cells * _BY_TOKEN.unpack_from(state.data, place)[1]
    for _ in range(layers):
        if by_dimension:
            kind, _, width = _BY_DIMENSION.unpack_from(state.data, place)
            _BY_TOKEN.pack_into(result.data, place, kind, 2 * width)
        else:
            kind, size = _BY_TOKEN.unpack_from(state.data, place)
            _BY_DIMENSION.pack_into(result.data, place, kind, 2, width := size // 2)
        start, place = place + _BY_TOKEN.size, place + _BY_TOKEN.size + 2 * width * cells
        values = state[start:place].view(np.uint16).reshape((width, cells) if by_dimension else (cells, width))
        result[start:place] = values.T.ravel().view(np.uint8)
    if place != len(state):
        raise ValueError("bytes are left over")
    return result
