"""The fast path. It applies to any Gluon block and loss, and changes nothing but the rounding of their results.

1. `Compiled` traces the block, and for training the loss with it, into one graph.
2. `rewrites.py` and `row_rewrites.py` edit that graph into a faster one.
3. A `Program` binds the graph to the model's weights, in one executor for each size of batch.
4. Each call copies the rows into an executor's input buffers, with images going through `frames.py`, and runs it.

An executor allocates its arrays once. A hybridized block would spend most of a small network's time in Python and
in allocation.
"""

import ctypes
import functools
import math
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppo_mx.arrays import SEQUENCE_STARTS, Arrays, Shapes, concatenate, row_count, zero_scalars
from ppo_mx.errors import InputError
from ppo_mx.parallel.hardware import cpu_flags
from ppo_mx.runtime import rewrites, row_rewrites, workload
from ppo_mx.runtime.eager import Gradient, Loss
from ppo_mx.runtime.engine import C_API, Buffer, FlatArrays, mx
from ppo_mx.runtime.frames import BlockedTiling, Tiling
from ppo_mx.runtime.graph import Graph, with_broadcasting
from ppo_mx.runtime.memory import SEQUENCE_PLACES, SEQUENCE_ROWS, sequence_layout
from ppo_mx.runtime.model import TRACED_ROWS, Model

# Larger batches run in micro-batches of about this many input floats: as fast, in a fraction of the memory.
MICRO_BATCH_FLOATS = 5_000_000
MAX_MICRO_BATCH_ROWS = 4096

ROW_WEIGHTS = "row_weights:"
"""An input with each row's weight in the loss. The rows that only pad an executor have 0."""
DECOY = "decoy:"
"""A variable that only asks for a gradient. `_with_decoy_gradient` says why."""
_inference_lock = threading.RLock()
"""Threads take turns, since an executor has one set of buffers and all executors share MXNet's scratch memory."""


@dataclass
class _Inference:
    """What computes one choice of outputs."""

    program: "Program"
    constants: Any
    """An executor for all that depends on the weights alone, or None. The program reads its outputs."""
    weights_version: int = -1
    """The model's version when `constants` last ran."""


class Compiled:
    """The runtime that runs rewritten graphs. Each is compiled at its first use, when the inputs' types are known."""

    def __init__(self, model: Model, bfloat16: bool = False) -> None:
        self._model = model
        self._bfloat16 = bfloat16
        self._weights = {name: buffer.device for name, buffer in model.weights.items()}
        self._inferences: dict[tuple[str, ...], _Inference] = {}
        self._multiply_adds = workload.all_multiply_adds(model)
        floats_per_row = sum(math.prod(shape) for shape in model.input_shapes.values())
        fitting_rows = max(MICRO_BATCH_FLOATS // floats_per_row, 1)
        power_of_two = 1 << (fitting_rows.bit_length() - 1)
        self._micro_batch_rows = min(power_of_two, MAX_MICRO_BATCH_ROWS)

    def outputs(self, inputs: Arrays, names: Sequence[str]) -> Arrays:
        threads = C_API.omp_get_max_threads()
        useful_threads = workload.useful_threads(self._multiply_adds * row_count(inputs))
        with _inference_lock:
            if useful_threads >= threads:
                return self._outputs(inputs, names)
            C_API.omp_set_num_threads(useful_threads)
            try:
                return self._outputs(inputs, names)
            finally:
                C_API.omp_set_num_threads(threads)

    def _outputs(self, inputs: Arrays, names: Sequence[str]) -> Arrays:
        key = tuple(names)
        if key not in self._inferences:
            self._inferences[key] = self._compile_inference(inputs, names)
        inference = self._inferences[key]
        if inference.constants is not None and inference.weights_version != self._model.version:
            inference.constants.forward(is_train=True)
            inference.weights_version = self._model.version

        count = row_count(inputs)
        if count <= self._micro_batch_rows:
            return _copy_rows(names, inference.program.run_all_rows(inputs, count), count)
        results = []
        for rows in self._micro_batches(np.arange(count)):
            results.append(_copy_rows(names, inference.program.run(inputs, rows), len(rows)))
        return concatenate(results)

    def gradient(
        self, loss: Loss, gradients: FlatArrays, sequence_length: int | None, names: Collection[str]
    ) -> Gradient:
        program: Program | None = None
        term_names: list[str] = []
        unreached: list[np.ndarray] = []

        def compute(batch: Arrays, rows: np.ndarray, weight: float) -> dict[str, float]:
            nonlocal program, term_names, unreached
            if program is None:
                wanted = {name: gradients.parts[name] for name in names}
                program, term_names = self._compile_loss(loss, batch, wanted, sequence_length)
                unreached = [part.host for name, part in gradients.parts.items() if name not in program.differentiated]

            if len(rows) == 0:
                gradients.whole.host[:] = 0
            starts = batch[SEQUENCE_STARTS] if sequence_length else None
            sums = np.zeros(len(term_names))
            for number, micro_batch in enumerate(self._micro_batches(rows, starts)):
                if number > 0:  # An executor overwrites the gradient, so micro-batches are summed here.
                    earlier = gradients.whole.host.copy()
                (terms,) = program.run(batch, micro_batch, weight)
                sums += np.add.reduce(terms[:, : len(micro_batch)], 1, np.float64)
                gradients.whole.download()
                for gradient in unreached:  # Another loss may have written these.
                    gradient.fill(0)
                if number > 0:
                    gradients.whole.host += earlier
            return dict(zip(term_names, (sums * weight).tolist(), strict=True))

        return compute

    def _micro_batches(self, rows: np.ndarray, starts: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """Split rows into micro-batches. Given `starts`, which marks where sequences begin, no sequence is cut."""
        while len(rows) > self._micro_batch_rows:
            end = self._micro_batch_rows
            if starts is not None:
                sequence_ends = np.append(np.flatnonzero(starts[rows])[1:], len(rows))
                fitting_sequences = int(np.searchsorted(sequence_ends, end, "right"))
                end = int(sequence_ends[max(fitting_sequences, 1) - 1])
            yield rows[:end]
            rows = rows[end:]
        if len(rows):
            yield rows

    def _compile_inference(self, inputs: Arrays, names: Sequence[str]) -> _Inference:
        model = self._model
        graph, tilings = self._optimized(model.symbol, inputs)
        graph.outputs = [graph.outputs[model.output_names.index(name)] for name in names]
        arrays = dict(self._weights)
        constants = None
        edges = rewrites.find_constants(graph, self._weights)
        if edges:
            constant_names, symbol = graph.cut_off(edges, "constant:")
            constants = symbol.bind(model.context, {name: arrays[name] for name in symbol.list_arguments()})
            arrays.update(zip(constant_names, constants.outputs, strict=True))
        return _Inference(Program(graph.symbol(), arrays, tilings, model.context), constants)

    def _compile_loss(
        self, loss: Loss, batch: Arrays, gradients: Mapping[str, Buffer], sequence_length: int | None
    ) -> tuple["Program", list[str]]:
        """Return a program whose one result is a (terms, B) table, and the names of those terms."""
        model = self._model
        shapes: Shapes = {name: (TRACED_ROWS, *array.shape[1:]) for name, array in batch.items()}
        if sequence_length:
            shapes[SEQUENCE_PLACES] = (TRACED_ROWS,)
            shapes[SEQUENCE_ROWS] = (sequence_length, 2)
        forward = functools.partial(model.call, mx.sym, sequence_length=sequence_length)
        terms = loss(mx.sym, forward, {name: mx.sym.var(name) for name in shapes})

        first_term = next(iter(terms.values()))
        table = mx.sym.stop_gradient(mx.sym.stack(*terms.values()))
        objective = mx.sym.make_loss(mx.sym.elemwise_mul(first_term, mx.sym.var(ROW_WEIGHTS)))
        symbol = model.renamed(mx.sym.Group([objective, table]))
        unknown = sorted(set(symbol.list_inputs()) - {*shapes, *self._weights, ROW_WEIGHTS})
        if unknown:
            raise InputError(
                f"The loss reads {unknown[0]}, which the network does not use. "
                "Call that layer in an update function, with learner.forward, or put its results into the samples."
            )
        symbol = with_broadcasting(symbol, model.shapes(TRACED_ROWS) | shapes)

        graph, tilings = self._optimized(symbol, batch, shapes | {ROW_WEIGHTS: (TRACED_ROWS,)})
        rewrites.block_gradients_times_zero(graph, zero_scalars(batch))
        if model.context == mx.cpu():
            rewrites.spell_out_layer_norms(graph)
            if "avx512bw" not in cpu_flags():
                rewrites.use_sigmoids_for_tanh(graph)
        program = Program(graph.symbol(), self._weights, tilings, model.context, gradients, sequence_length)
        return program, list(terms)

    def _optimized(self, symbol: Any, inputs: Arrays, shapes: Shapes | None = None) -> tuple[Graph, dict[str, Tiling]]:
        """Apply the rewrites that inference and training share. Return the graph, and its tiled inputs by name."""
        graph = Graph(symbol)
        variable_shapes = self._model.shapes(TRACED_ROWS) | (shapes or {})
        rewrites.skip_needless_moves(graph, graph.shapes(variable_shapes))
        rewrites.simplify(graph, inputs)
        rewrites.spell_out_prelu(graph)
        if self._model.context == mx.cpu():
            row_rewrites.vectorize_softmaxes(graph, graph.shapes(variable_shapes))
            row_rewrites.use_products_with_ones(graph, graph.shapes(variable_shapes))
        tilings = rewrites.tile_first_convolutions(graph, inputs)
        blocked = {}
        for name, tiling in tilings.items():
            if tiling.size == 4 and inputs[tiling.source].itemsize == 1 and self._model.context == mx.cpu():
                blocked[name] = BlockedTiling(tiling.source, tiling.size, tiling.centered, self._bfloat16)
        if self._bfloat16:
            rewrites.use_bfloat16(graph, blocked)
        return graph, tilings | blocked


def _copy_rows(names: Sequence[str], outputs: list[np.ndarray], count: int) -> Arrays:
    """Return a program's outputs by name, without their padding, in memory that its next run leaves alone."""
    return {name: array[:count].copy() for name, array in zip(names, outputs, strict=True)}


class _Executor:
    """An MXNet executor with its input buffers. It is run through MXNet's C interface.

    MXNet's Python wrappers take longer than a small network does.
    """

    def __init__(self, bound: Any, inputs: dict[str, Buffer]) -> None:
        self.bound = bound
        self.inputs = inputs
        self._handle = bound.handle
        self._outputs = []
        self._copy_arguments = []
        for output in bound.outputs[1:]:  # The first is the loss or the decoy, which nobody reads.
            array = np.empty(output.shape, output.dtype)
            address = ctypes.c_void_p(array.ctypes.data)
            self._outputs.append(array)
            self._copy_arguments.append((output.handle, address, ctypes.c_size_t(array.size)))

    def run(self, backward: bool) -> list[np.ndarray]:
        # The 1 is training mode. Outside it, oneDNN operators rearrange the weights in place.
        status = C_API.MXExecutorForward(self._handle, 1)
        if backward and status == 0:
            status = C_API.MXExecutorBackwardEx(self._handle, 0, None, 1)
        for arguments in self._copy_arguments:
            if status == 0:
                status = C_API.MXNDArraySyncCopyToCPU(*arguments)
        mx.base.check_call(status)
        return self._outputs


class Program:
    """A graph that is bound to the weights. Given `gradients`, its first output is a loss, whose gradient goes there.

    An executor has fixed shapes, so there is one for each capacity in rows and in sequences, and batches are padded.
    """

    def __init__(
        self,
        symbol: Any,
        weights: Mapping[str, Any],
        tilings: Mapping[str, Tiling],
        context: Any,
        gradients: Mapping[str, Buffer] | None = None,
        sequence_length: int | None = None,
    ) -> None:
        self.differentiated = set(symbol.list_arguments()).intersection(gradients or ())
        """The weights whose gradients a run writes."""
        if not gradients:
            symbol = _with_decoy_gradient(symbol)
        self._symbol = symbol
        self._weights = weights
        self._tilings = tilings
        self._context = context
        self._gradients = gradients
        self._sequence_length = sequence_length
        self._executors: dict[tuple[int, int], _Executor] = {}
        self._loaded_rows: np.ndarray | None = None
        self._loaded_executor: _Executor

    def run(self, batch: Arrays, rows: np.ndarray, weight: float = 1.0) -> list[np.ndarray]:
        """Return the outputs for those rows, less the loss. They may be padded, and are valid until the next call.

        The very same `rows` as last time are not copied again, so a minibatch that is the whole rollout is copied once.
        """
        if rows is not self._loaded_rows:
            self._loaded_executor = self._load(batch, rows, weight)
            self._loaded_rows = rows
        return self._loaded_executor.run(backward=self._gradients is not None)

    def run_all_rows(self, inputs: Arrays, count: int) -> list[np.ndarray]:
        """Do as `run` does for all rows. Inputs that fill an executor exactly, as in acting, need only a plain copy."""
        executor = self._executors.get((count, 0))
        if executor is None or self._tilings:
            return self.run(inputs, np.arange(count))
        self._loaded_rows = None
        for name, buffer in executor.inputs.items():
            buffer.host[...] = inputs[name]
            buffer.upload()
        return executor.run(backward=False)

    def _load(self, batch: Arrays, rows: np.ndarray, weight: float) -> _Executor:
        """Copy the rows into the inputs of an executor that has room for them, and return it."""
        count = len(rows)
        capacity = _round_up(count)
        sequences = 0
        layout: Arrays = {}
        if self._sequence_length:
            starts = batch[SEQUENCE_STARTS][rows]
            sequences = _round_up(int(starts.sum()))
            layout = sequence_layout(starts, self._sequence_length, sequences)
        if (capacity, sequences) not in self._executors:
            self._executors[capacity, sequences] = self._bind(batch, capacity, sequences)
        executor = self._executors[capacity, sequences]

        if count < capacity:  # Copies of a real row stay finite, where zeros or stale rows might not.
            rows = np.concatenate([rows, np.full(capacity - count, rows[0])])
        for name, buffer in executor.inputs.items():
            host = buffer.host
            if name in self._tilings:
                tiling = self._tilings[name]
                tiling.write(batch[tiling.source], rows, host)
            elif name in layout:
                length = len(layout[name])
                host[:length] = layout[name]
                host[length:] = 0
            elif name == ROW_WEIGHTS:
                host[:count] = weight
                host[count:] = 0
            elif batch[name].ndim == 0:
                host.fill(batch[name])
            elif batch[name].dtype == np.float32:
                batch[name].take(rows, 0, host, "clip")  # The default mode would write through a copy.
            else:
                host[...] = batch[name][rows]
            buffer.upload()
        return executor

    def _bind(self, batch: Arrays, capacity: int, sequences: int) -> _Executor:
        """Make an executor. It shares the bulk of its memory with one that differs only in its sequences."""
        siblings = [executor for (rows, _), executor in self._executors.items() if rows == capacity]
        names = self._symbol.list_arguments()
        inputs = {}
        for name in names:
            if siblings and name in self._tilings:
                inputs[name] = siblings[0].inputs[name]
            elif name not in self._weights and name != DECOY:
                inputs[name] = self._allocate(name, batch, capacity, sequences)

        arrays = dict(self._weights) | {name: buffer.device for name, buffer in inputs.items()}
        if self._gradients:  # Only weights get gradients. That of the frames would be much of the backward pass.
            gradients = {name: self._gradients[name].device for name in self.differentiated}
        else:
            arrays[DECOY] = mx.nd.zeros(1, self._context)
            gradients = {DECOY: mx.nd.zeros(1, self._context)}
        bound = self._symbol.bind(
            self._context,
            {name: arrays[name] for name in names},
            args_grad=gradients,
            grad_req=dict.fromkeys(gradients, "write"),
            shared_exec=siblings[0].bound if siblings else None,
        )
        return _Executor(bound, inputs)

    def _allocate(self, name: str, batch: Arrays, capacity: int, sequences: int) -> Buffer:
        """Return the buffer for one input."""
        if name in self._tilings:
            tiling = self._tilings[name]
            image_shape = batch[tiling.source].shape[1:]
            return tiling.allocate((capacity, *tiling.shape(image_shape)), self._context)
        if name == SEQUENCE_ROWS:
            return Buffer.zeros((self._sequence_length or 0, sequences), self._context)
        if name in batch:
            return Buffer.zeros((capacity, *batch[name].shape[1:]), self._context)
        return Buffer.zeros((capacity,), self._context)


def _with_decoy_gradient(symbol: Any) -> Any:
    """Return the graph, plus a first output that asks for a gradient and has nothing to do with the rest.

    MXNet fuses the layers of a graph that needs no gradient. Fused layers keep a private copy of their weights,
    and would never see an update.
    """
    decoy = mx.sym.make_loss(mx.sym.var(DECOY))
    outputs = [mx.sym.stop_gradient(output) for output in symbol]
    return mx.sym.Group([decoy, *outputs])


@functools.cache
def _round_up(count: int) -> int:
    """Round up to three significant bits, so that batches of any size share a few executors with little padding."""
    unit = 1 << max(count.bit_length() - 3, 0)
    return math.ceil(count / unit) * unit
