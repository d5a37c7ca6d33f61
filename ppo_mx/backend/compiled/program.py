"""Running a traced graph through bound executors, whose arrays are allocated once.

A hybridized call spends most of a small network's time in Python and in allocation.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppo_mx.backend.buffers import Buffer, FlatArrays
from ppo_mx.backend.compiled.frames import Tiling
from ppo_mx.backend.compiled.rewrites import OBSERVATIONS
from ppo_mx.backend.engine import mx

# Larger batches run in pieces of about this many input floats: as fast, in a fraction of the memory.
PIECE_FLOATS = 4_000_000
MAX_PIECE_ROWS = 4096
DECOY = "decoy"


def _unfused(symbol: Any) -> Any:
    """The graph, plus a variable that asks for a gradient and has nothing to do with the rest.

    MXNet fuses the layers of a graph that needs no gradient. Fused layers keep a private copy
    of their weights, and would never see an update.
    """
    return mx.sym.Group([mx.sym.make_loss(mx.sym.var(DECOY)), mx.sym.stop_gradient(symbol)])


def _capacity(rows: int) -> int:
    """Round up to three significant bits, so that batches of any size share a few executors."""
    unit = 1 << max(rows.bit_length() - 3, 0)
    return math.ceil(rows / unit) * unit


class Program:
    """A graph bound to the weights. Given `gradients`, it also writes there those of its first output."""

    def __init__(
        self,
        symbol: Any,
        weights: Mapping[str, Any],
        observation_shape: tuple[int, ...],
        tiling: Tiling,
        context: Any,
        gradients: FlatArrays | None = None,
    ) -> None:
        self._symbol = symbol if gradients else _unfused(symbol)
        self._names = self._symbol.list_arguments()
        self._weights = weights
        self._input_shape = tiling.shape(observation_shape)
        self._tiling = tiling
        self._context = context
        self._gradients = gradients
        self._bound: dict[int, tuple[Any, dict[str, Buffer]]] = {}
        fitting = max(PIECE_FLOATS // math.prod(observation_shape), 1)
        self.piece_rows = min(1 << (fitting.bit_length() - 1), MAX_PIECE_ROWS)

    def _bind(self, capacity: int, rows: Mapping[str, np.ndarray], scalars: Mapping[str, float]) -> Any:
        shapes = {name: (capacity, *array.shape[1:]) for name, array in rows.items() if name != OBSERVATIONS}
        shapes |= dict.fromkeys(scalars, (1,))
        inputs = {name: Buffer.zeros(shape, self._context) for name, shape in shapes.items() if name in self._names}
        inputs[OBSERVATIONS] = self._tiling.allocate((capacity, *self._input_shape), self._context)
        arrays = {**self._weights, **{name: buffer.device for name, buffer in inputs.items()}}
        if self._gradients:  # Only the weights get gradient arrays, so none is computed for the frames.
            gradients = {name: part.device for name, part in self._gradients.parts.items()}
        else:
            arrays[DECOY], gradients = mx.nd.zeros(1, self._context), {DECOY: mx.nd.zeros(1, self._context)}
        executor = self._symbol.bind(
            self._context,
            {name: arrays[name] for name in self._names},
            args_grad=gradients,
            grad_req={name: "write" if name in gradients else "null" for name in self._names},
        )
        return executor, inputs

    def run(self, rows: Mapping[str, np.ndarray], scalars: Mapping[str, float]) -> np.ndarray:
        """The last output for at most `piece_rows` rows. Spare rows get a share of 0."""
        count = len(rows[OBSERVATIONS])
        capacity = _capacity(count)
        if capacity not in self._bound:
            self._bound[capacity] = self._bind(capacity, rows, scalars)
        executor, inputs = self._bound[capacity]
        for name, buffer in inputs.items():
            if name in scalars:
                buffer.host[0] = scalars[name]
            else:
                if name == OBSERVATIONS:
                    self._tiling.write(rows[name], buffer.host[:count])
                else:
                    buffer.host[:count] = rows[name]
                # Copies of a real row stay finite, where zeros or stale rows might not.
                buffer.host[count:] = 0 if name == "shares" else buffer.host[0]
            buffer.upload()
        # Outside training mode, oneDNN operators rearrange the weights in place.
        executor.forward(is_train=True)
        if self._gradients:
            executor.backward()
        return executor.outputs[-1].asnumpy()
