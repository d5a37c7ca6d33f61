"""Running a graph through bound executors, whose arrays are allocated once.

A hybridized call spends most of a small network's time in Python and in allocation.
"""

import ctypes
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppo_mx.arrays import SEQUENCE_STARTS, Arrays
from ppo_mx.runtime.buffers import Buffer
from ppo_mx.runtime.compiled.frames import Tiling
from ppo_mx.runtime.engine import mx
from ppo_mx.runtime.memory import SEQUENCE_PLACES, SEQUENCE_ROWS, sequence_layout

DECOY = "decoy:"
ROW_WEIGHTS = "row_weights:"
"""Each row's weight in a sum. The rows that only fill an executor have 0."""
LIBRARY, check = mx.base._LIB, mx.base.check_call


def _unfused(symbol: Any) -> Any:
    """The graph, plus a variable that asks for a gradient and has nothing to do with the rest.

    MXNet fuses the layers of a graph that needs no gradient. Fused layers keep a private copy
    of their weights, and would never see an update.
    """
    return mx.sym.Group([mx.sym.make_loss(mx.sym.var(DECOY)), *map(mx.sym.stop_gradient, symbol)])


@functools.cache
def _capacity(count: int, significant_bits: int) -> int:
    """Round up, so that batches of any size share a few executors."""
    unit = 1 << max(count.bit_length() - significant_bits, 0)
    return math.ceil(count / unit) * unit


class _Bound:
    def __init__(self, executor: Any, inputs: dict[str, Buffer]) -> None:
        self.executor = executor
        self.inputs = inputs
        self._handle = executor.handle
        self._outputs = [np.empty(output.shape, output.dtype) for output in executor.outputs[1:]]
        self._copies = [
            (output.handle, ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.size))
            for output, array in zip(executor.outputs[1:], self._outputs, strict=True)
        ]

    def run(self, backward: bool) -> list[np.ndarray]:
        """Through MXNet's C interface, since its Python wrappers take longer than a small network."""
        # Outside training mode, oneDNN operators rearrange the weights in place.
        status = LIBRARY.MXExecutorForward(self._handle, 1)
        if backward:
            status = status or LIBRARY.MXExecutorBackwardEx(self._handle, 0, None, 1)
        for arguments in self._copies:
            status = status or LIBRARY.MXNDArraySyncCopyToCPU(*arguments)
        check(status)
        return self._outputs


class Program:
    """A graph bound to the weights. Given `gradients`, its first output is a loss, whose gradient goes there."""

    def __init__(
        self,
        symbol: Any,
        weights: Mapping[str, Any],
        tilings: Mapping[str, Tiling],
        context: Any,
        gradients: Mapping[str, Buffer] | None = None,
        sequence_length: int | None = None,
    ) -> None:
        self._symbol = symbol if gradients else _unfused(symbol)
        self._weights = weights
        self._tilings = tilings
        self._context = context
        self._gradients = gradients
        self.differentiated = set(symbol.list_arguments()).intersection(gradients or ())
        self._sequence_length = sequence_length
        self._bound: dict[tuple[int, int], _Bound] = {}
        self._last: tuple[np.ndarray, _Bound] | None = None

    def _allocate(self, name: str, batch: Arrays, capacity: int, sequences: int) -> Buffer:
        if tiling := self._tilings.get(name):
            return tiling.allocate((capacity, *tiling.shape(batch[tiling.source].shape[1:])), self._context)
        if name == SEQUENCE_ROWS:
            return Buffer.zeros((self._sequence_length or 0, sequences), self._context)
        return Buffer.zeros((capacity, *batch[name].shape[1:]) if name in batch else (capacity,), self._context)

    def _bind(self, batch: Arrays, capacity: int, sequences: int) -> _Bound:
        names = self._symbol.list_arguments()
        fed = [name for name in names if name not in self._weights and name != DECOY]
        # Executors that differ only in their sequences share the bulk of their memory.
        sibling = next((bound for key, bound in self._bound.items() if key[0] == capacity), None)
        shared = {name: buffer for name, buffer in sibling.inputs.items() if name in self._tilings} if sibling else {}
        inputs = {name: shared.get(name) or self._allocate(name, batch, capacity, sequences) for name in fed}
        arrays = {**self._weights, **{name: buffer.device for name, buffer in inputs.items()}}
        if self._gradients:  # Only the weights get gradient arrays, so none is computed for the frames.
            gradients = {name: part.device for name, part in self._gradients.items() if name in names}
        else:
            arrays[DECOY], gradients = mx.nd.zeros(1, self._context), {DECOY: mx.nd.zeros(1, self._context)}
        executor = self._symbol.bind(
            self._context,
            {name: arrays[name] for name in names},
            args_grad=gradients,
            grad_req={name: "write" if name in gradients else "null" for name in names},
            shared_exec=sibling and sibling.executor,
        )
        return _Bound(executor, inputs)

    def run(self, batch: Arrays, rows: np.ndarray, weight: float = 1.0) -> list[np.ndarray]:
        """The outputs, but for the loss. They may have spare rows at the end, and are valid until the next call."""
        if self._last is None or self._last[0] is not rows:
            self._last = rows, self._fill(batch, rows, weight)
        return self._last[1].run(backward=self._gradients is not None)

    def run_whole(self, inputs: Arrays, count: int) -> list[np.ndarray]:
        """As `run` on all rows. While acting, this is all that a step needs."""
        bound = self._bound.get((count, 0))
        if bound is None or self._tilings:
            return self.run(inputs, np.arange(count))
        self._last = None
        for name, buffer in bound.inputs.items():
            buffer.host[...] = inputs[name]
            buffer.upload()
        return bound.run(backward=False)

    def _fill(self, batch: Arrays, rows: np.ndarray, weight: float) -> _Bound:
        count, capacity, sequences, layout = len(rows), _capacity(len(rows), 3), 0, {}
        if self._sequence_length:
            starts = batch[SEQUENCE_STARTS][rows]
            sequences = _capacity(int(starts.sum()), 3)
            layout = sequence_layout(starts, self._sequence_length, sequences)
        if (capacity, sequences) not in self._bound:
            self._bound[capacity, sequences] = self._bind(batch, capacity, sequences)
        bound = self._bound[capacity, sequences]
        if count < capacity:  # Copies of a real row stay finite, where zeros or stale rows might not.
            rows = np.concatenate([rows, np.full(capacity - count, rows[0])])
        for name, buffer in bound.inputs.items():
            host = buffer.host
            if name in self._tilings:
                self._tilings[name].write(batch[self._tilings[name].source], rows, host)
            elif name in (SEQUENCE_ROWS, SEQUENCE_PLACES):
                host[: len(layout[name])], host[len(layout[name]) :] = layout[name], 0
            elif name == ROW_WEIGHTS:
                host[:count], host[count:] = weight, 0
            elif not (array := batch[name]).ndim:
                host.fill(array)
            elif array.dtype == np.float32:
                array.take(rows, 0, host, "clip")  # "raise" would write through a copy.
            else:
                host[...] = array[rows]
            buffer.upload()
        return bound
