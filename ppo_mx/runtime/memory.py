"""Recurrent state, for a block whose call has no argument for it.

While a model calls its block, a `RecurrentPass` is active, and each `Memory` layer gets its state from that. So any
block, at any depth, can hold one. The rest of the network sees plain rows: only a Memory layer arranges them in
sequences, and it puts its results back in the order of the rows.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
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
"""An attribute that keeps an operator out of bfloat16."""
FUSED_MODES = {mx.gluon.rnn.LSTMCell: "lstm", mx.gluon.rnn.GRUCell: "gru"}

_active_pass: ContextVar["RecurrentPass | None"] = ContextVar("active_pass", default=None)


class Memory(mx.gluon.HybridBlock):
    """A layer that runs a Gluon recurrent `cell` along each episode, from a state of zeros. It takes (B, features)."""

    def __init__(self, cell: Any) -> None:
        super().__init__()
        if not isinstance(cell, mx.gluon.rnn.RecurrentCell):
            raise InputError(
                f"Memory needs a Gluon recurrent cell, such as rnn.GRUCell(64), not {type(cell).__name__}."
            )
        self.cell = cell
        self._state_shapes = [tuple(info["shape"][1:]) for info in cell.state_info(1)]

    def hybrid_forward(self, F: Any, inputs: Tensor) -> Tensor:
        recurrent_pass = _active_pass.get()
        if recurrent_pass is None:
            raise InputError("A Memory layer runs only inside a ppo_mx agent. Elsewhere, call its `cell`.")
        with mx.AttrScope(**{KEEP_FLOAT32: "1"}):  # Rounding would build up along a sequence.
            return recurrent_pass.run_layer(F, self, inputs)


def memory_layers(block: Any) -> list[Memory]:
    """Return the Memory layers at any depth of a block, each once."""
    blocks: list[Any] = []
    block.apply(blocks.append)
    return [layer for layer in dict.fromkeys(blocks) if isinstance(layer, Memory)]


def state_size(layers: list[Memory]) -> int:
    """Return how many numbers these layers remember for one row."""
    size = 0
    for layer in layers:
        size += sum(math.prod(shape) for shape in layer._state_shapes)
    return size


def sequence_layout(starts: np.ndarray, length: int, width: int) -> Arrays:
    """Return SEQUENCE_ROWS and SEQUENCE_PLACES for rows that lie sequence by sequence.

    `starts` marks each sequence's first row, and `width` is at least the number of sequences.
    """
    sequences = np.cumsum(starts) - 1
    times = np.arange(len(starts)) - np.flatnonzero(starts)[sequences]
    rows = np.zeros((length, width), np.float32)
    rows[times, sequences] = np.arange(len(starts))
    return {SEQUENCE_ROWS: rows, SEQUENCE_PLACES: times * width + sequences}


class RecurrentPass:
    """The states of a block's Memory layers during one forward pass.

    With a `sequence_length` the layers run along whole sequences. With None they take one step of each row.
    """

    def __init__(self, layers: list[Memory], batch: Mapping[str, Tensor], sequence_length: int | None) -> None:
        self._layers = layers
        self._batch = batch
        self._sequence_length = sequence_length
        self._next_states: dict[Memory, list[Tensor]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        """Let the Memory layers that are called in this block find the pass."""
        token = _active_pass.set(self)
        try:
            yield
        finally:
            _active_pass.reset(token)

    def run_layer(self, F: Any, layer: Memory, inputs: Tensor) -> Tensor:
        """Return a layer's output for each row."""
        if layer in self._next_states or layer not in self._layers:
            raise InputError("Each Memory layer must be an attribute of its block, and be called once a step.")
        self._next_states[layer] = []
        if self._sequence_length is None:
            states = self._states_of(F, layer, self._batch[STATES])
            outputs, next_states = layer.cell(inputs, states)
            self._next_states[layer] = next_states
            return outputs

        rows = self._batch[SEQUENCE_ROWS]
        first_rows = F.slice_axis(rows, axis=0, begin=0, end=1).reshape((-1,))
        states = self._states_of(F, layer, F.take(self._batch[STATES], first_rows))
        outputs = _unroll(F, layer.cell, F.take(inputs, rows), states, self._sequence_length)
        return F.take(outputs, self._batch[SEQUENCE_PLACES])

    def next_states(self, F: Any) -> Tensor:
        """Return the states of all layers after one step, side by side."""
        if len(self._next_states) < len(self._layers):
            raise InputError("The network has a Memory layer that it never calls.")
        columns = []
        for layer in self._layers:
            columns += [F.flatten(state) for state in self._next_states[layer]]
        return F.concat(*columns, dim=1)

    def _states_of(self, F: Any, layer: Memory, all_states: Tensor) -> list[Tensor]:
        """Cut one layer's states out of the columns of all layers' states."""
        earlier_layers = self._layers[: self._layers.index(layer)]
        begin = state_size(earlier_layers)
        states = []
        for shape in layer._state_shapes:
            end = begin + math.prod(shape)
            state = F.slice_axis(all_states, axis=1, begin=begin, end=end)
            if len(shape) != 1:
                state = state.reshape((0, *shape))
            states.append(state)
            begin = end
        return states


def _unroll(F: Any, cell: Any, inputs: Tensor, states: list[Tensor], length: int) -> Tensor:
    """Run a cell along (T, N, ...) inputs, and return (T x N, ...) outputs. In a reshape, -3 merges two axes."""
    if F is mx.sym and _can_fuse(cell):
        return _fused_rnn(cell, inputs, states).reshape((-3, 0))
    outputs = []
    for time in range(length):
        step_inputs = F.slice_axis(inputs, axis=0, begin=time, end=time + 1).reshape((-3, -2))
        output, states = cell(step_inputs, states)
        outputs.append(output)
    return F.concat(*outputs, dim=0)


def _can_fuse(cell: Any) -> bool:
    """Return whether the cell is a stock LSTM or GRU, which is all that MXNet's RNN operator computes."""
    return (
        type(cell) in FUSED_MODES
        and getattr(cell, "_activation", "tanh") == "tanh"
        and getattr(cell, "_recurrent_activation", "sigmoid") == "sigmoid"
    )


def _fused_rnn(cell: Any, inputs: Tensor, states: list[Tensor]) -> Tensor:
    """Run a whole sequence as one operator, on the cell's own weights. An unrolled cell has a dozen for each step."""
    weights = (cell.i2h_weight, cell.h2h_weight, cell.i2h_bias, cell.h2h_bias)
    flat_weights = [weight.var().reshape((-1,)) for weight in weights]
    first_states = [state.expand_dims(0) for state in states]
    return mx.sym.RNN(
        inputs.reshape((0, 0, -1)),
        mx.sym.concat(*flat_weights, dim=0),
        *first_states,
        state_size=cell._hidden_size,
        num_layers=1,
        mode=FUSED_MODES[type(cell)],
    )
