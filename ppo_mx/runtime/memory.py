"""Recurrent state in a block whose call has no argument for it.

A Memory layer finds its state in the surrounding `carrying` block. So any block, at any depth, can hold one.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ppo_mx.arrays import STATES, Arrays, Tensor
from ppo_mx.errors import InputError
from ppo_mx.runtime.engine import mx

SEQUENCE_ROWS = "sequence_rows"
"""(T, N): the row of the batch at each step of each sequence. Past its end a sequence repeats row 0."""
SEQUENCE_PLACES = "sequence_places"
"""(B,): where each row lies among those T x N. No loss reads the other places, so padding counts in nothing."""
KEEP_FLOAT32 = "__keep_float32__"
FUSED_MODES = {mx.gluon.rnn.LSTMCell: "lstm", mx.gluon.rnn.GRUCell: "gru"}


class Memory(mx.gluon.HybridBlock):
    """A layer that runs a Gluon recurrent `cell` along each episode, from a state of zeros. It takes (B, features)."""

    def __init__(self, cell: Any) -> None:
        super().__init__()
        if not isinstance(cell, mx.gluon.rnn.RecurrentCell):
            raise InputError(
                f"Memory needs a Gluon recurrent cell, such as rnn.GRUCell(64), not {type(cell).__name__}."
            )
        self.cell = cell
        self._shapes = [tuple(info["shape"][1:]) for info in cell.state_info(1)]

    def hybrid_forward(self, F: Any, inputs: Tensor) -> Tensor:
        carrier = _carrier.get()
        if carrier is None:
            raise InputError("A Memory layer runs only inside a ppo_mx agent. Elsewhere, call its `cell`.")
        with mx.AttrScope(**{KEEP_FLOAT32: "1"}):  # Rounding would build up along a sequence.
            return carrier.run(F, self, inputs)


def memory_layers(block: Any) -> list[Memory]:
    found: list[Any] = []
    block.apply(found.append)
    return [layer for layer in dict.fromkeys(found) if isinstance(layer, Memory)]


def state_size(layers: list[Memory]) -> int:
    return sum(math.prod(shape) for layer in layers for shape in layer._shapes)


@dataclass
class Carrier:
    layers: list[Memory]
    inputs: Mapping[str, Tensor]
    sequence_length: int | None
    """None for one step of each row."""
    _new_states: dict[Memory, list[Tensor]] = field(default_factory=dict)

    def run(self, F: Any, layer: Memory, inputs: Tensor) -> Tensor:
        if layer in self._new_states or layer not in self.layers:
            raise InputError("Each Memory layer must be an attribute of its block, and be called once a step.")
        self._new_states[layer] = []
        if self.sequence_length is None:
            outputs, self._new_states[layer] = layer.cell(inputs, self._states_of(F, layer, self.inputs[STATES]))
            return outputs
        rows = self.inputs[SEQUENCE_ROWS]
        first_rows = F.slice_axis(rows, axis=0, begin=0, end=1).reshape((-1,))
        states = self._states_of(F, layer, F.take(self.inputs[STATES], first_rows))
        outputs = _unroll(F, layer.cell, F.take(inputs, rows), states, self.sequence_length)
        return F.take(outputs, self.inputs[SEQUENCE_PLACES])

    def _states_of(self, F: Any, layer: Memory, all_states: Tensor) -> list[Tensor]:
        begin, states = state_size(self.layers[: self.layers.index(layer)]), []
        for shape in layer._shapes:
            state = F.slice_axis(all_states, axis=1, begin=begin, end=begin + math.prod(shape))
            states.append(state if len(shape) == 1 else state.reshape((0, *shape)))
            begin += math.prod(shape)
        return states

    def new_states(self, F: Any) -> Tensor:
        if len(self._new_states) < len(self.layers):
            raise InputError("The network has a Memory layer that it never calls.")
        return F.concat(*(F.flatten(state) for layer in self.layers for state in self._new_states[layer]), dim=1)


_carrier: ContextVar[Carrier | None] = ContextVar("carrier", default=None)


@contextmanager
def carrying(carrier: Carrier) -> Iterator[None]:
    token = _carrier.set(carrier)
    try:
        yield
    finally:
        _carrier.reset(token)


def _unroll(F: Any, cell: Any, inputs: Tensor, states: list[Tensor], length: int) -> Tensor:
    """(T, N, ...) to (T x N, ...). A traced LSTM or GRU becomes one operator, with the cell's own weights."""
    activations = getattr(cell, "_activation", "tanh"), getattr(cell, "_recurrent_activation", "sigmoid")
    if F is mx.sym and type(cell) in FUSED_MODES and activations == ("tanh", "sigmoid"):
        weights = (cell.i2h_weight, cell.h2h_weight, cell.i2h_bias, cell.h2h_bias)
        flat = F.concat(*(weight.var().reshape((-1,)) for weight in weights), dim=0)
        first = [state.expand_dims(0) for state in states]
        options = {"state_size": cell._hidden_size, "num_layers": 1, "mode": FUSED_MODES[type(cell)]}
        return F.RNN(inputs.reshape((0, 0, -1)), flat, *first, **options).reshape((-3, 0))
    outputs = []
    for time in range(length):
        output, states = cell(F.slice_axis(inputs, axis=0, begin=time, end=time + 1).reshape((-3, -2)), states)
        outputs.append(output)
    return F.concat(*outputs, dim=0)


def sequence_layout(starts: np.ndarray, length: int, width: int) -> Arrays:
    """For rows that lie sequence by sequence. `width` is at least the number of sequences."""
    sequences = np.cumsum(starts) - 1
    times = np.arange(len(starts)) - np.flatnonzero(starts)[sequences]
    rows = np.zeros((length, width), np.float32)
    rows[times, sequences] = np.arange(len(starts))
    return {SEQUENCE_ROWS: rows, SEQUENCE_PLACES: times * width + sequences}
