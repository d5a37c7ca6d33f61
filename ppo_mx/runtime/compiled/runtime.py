"""The fast path: trace the block and the loss, rewrite the graph, and run it in pieces."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ppo_mx.arrays import SEQUENCE_STARTS, Arrays, Shapes, concatenate, row_count, zero_scalars
from ppo_mx.parallel.hardware import cpu_flags
from ppo_mx.runtime.buffers import Buffer, FlatArrays
from ppo_mx.runtime.compiled import rewrites
from ppo_mx.runtime.compiled.frames import BlockedTiling, Tiling
from ppo_mx.runtime.compiled.program import ROW_WEIGHTS, Program
from ppo_mx.runtime.engine import mx
from ppo_mx.runtime.graph import Graph, with_broadcasting
from ppo_mx.runtime.interface import Gradient, Loss
from ppo_mx.runtime.memory import SEQUENCE_PLACES, SEQUENCE_ROWS
from ppo_mx.runtime.model import Model

# Larger batches run in pieces of about this many input floats: as fast, in a fraction of the memory.
PIECE_FLOATS = 5_000_000
MAX_PIECE_ROWS = 4096


class Compiled:
    def __init__(self, model: Model, bfloat16: bool = False) -> None:
        self._model = model
        self._bfloat16 = bfloat16
        self._weights = {name: buffer.device for name, buffer in model.weights.items()}
        self._programs: dict[tuple[str, ...], tuple[Program, Any]] = {}
        self._cast_versions: dict[tuple[str, ...], int] = {}
        fitting = max(PIECE_FLOATS // sum(map(math.prod, model.input_shapes.values())), 1)
        self._piece_rows = min(1 << (fitting.bit_length() - 1), MAX_PIECE_ROWS)

    def _optimized(self, symbol: Any, inputs: Arrays, shapes: Shapes | None = None) -> tuple[Graph, dict[str, Tiling]]:
        graph = Graph(symbol)
        rewrites.skip_needless_moves(graph, graph.shapes(self._model.shapes(3) | (shapes or {})))
        rewrites.simplify(graph, inputs)
        rewrites.spell_out_prelu(graph)
        tilings = rewrites.tile_first_convolutions(graph, inputs)
        blocked = {
            name: BlockedTiling(tiling.source, tiling.size, tiling.centered, self._bfloat16)
            for name, tiling in tilings.items()
            if (tiling.size, inputs[tiling.source].itemsize, self._model.context) == (4, 1, mx.cpu())
        }
        if self._bfloat16:
            rewrites.use_bfloat16(graph, blocked)
        return graph, tilings | blocked

    def _inference(self, inputs: Arrays, names: Sequence[str]) -> tuple[Program, Any]:
        """The second result computes all that depends on the weights alone, and is run when they have changed."""
        model = self._model
        graph, tilings = self._optimized(model.symbol, inputs)
        graph.outputs = [graph.outputs[model.output_names.index(name)] for name in names]
        cast_names, casts = rewrites.split_off_constants(graph, self._weights)
        weights, caster = self._weights, None
        if cast_names:
            caster = casts.bind(model.context, {name: weights[name] for name in casts.list_arguments()})
            weights = weights | dict(zip(cast_names, caster.outputs, strict=True))
        return Program(graph.symbol(), weights, tilings, model.context), caster

    def outputs(self, inputs: Arrays, names: Sequence[str]) -> Arrays:
        key, count = tuple(names), row_count(inputs)
        if key not in self._programs:
            self._programs[key] = self._inference(inputs, names)
        program, caster = self._programs[key]
        if caster and self._cast_versions.get(key) != self._model.version:
            caster.forward(is_train=True)
            self._cast_versions[key] = self._model.version
        if count <= self._piece_rows:
            return {
                name: array[:count].copy() for name, array in zip(names, program.run_whole(inputs, count), strict=True)
            }
        return concatenate(
            [
                {name: array[: len(rows)].copy() for name, array in zip(names, program.run(inputs, rows), strict=True)}
                for rows in self._pieces(np.arange(count))
            ]
        )

    def _pieces(self, rows: np.ndarray, starts: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """No sequence is cut."""
        while len(rows) > (end := self._piece_rows):
            if starts is not None:
                cuts = np.append(np.flatnonzero(starts[rows])[1:], len(rows))
                end = int(cuts[max(int(np.searchsorted(cuts, end, "right")) - 1, 0)])
            yield rows[:end]
            rows = rows[end:]
        if len(rows):
            yield rows

    def _training(
        self, loss: Loss, batch: Arrays, gradients: Mapping[str, Buffer], sequence_length: int | None
    ) -> tuple[Program, list[str]]:
        model = self._model
        shapes = {name: (3, *array.shape[1:]) for name, array in batch.items()}
        shapes |= {SEQUENCE_PLACES: (3,), SEQUENCE_ROWS: (sequence_length, 2)} if sequence_length else {}
        forward = partial(model.call, mx.sym, sequence_length=sequence_length)
        terms = loss(mx.sym, forward, {name: mx.sym.var(name) for name in shapes})
        table = mx.sym.stop_gradient(mx.sym.stack(*terms.values()))
        objective = mx.sym.make_loss(mx.sym.elemwise_mul(next(iter(terms.values())), mx.sym.var(ROW_WEIGHTS)))
        whole = with_broadcasting(model.renamed(mx.sym.Group([objective, table])), model.shapes(3) | shapes)
        graph, tilings = self._optimized(whole, batch, shapes | {ROW_WEIGHTS: (3,)})
        rewrites.block_gradients_times_zero(graph, zero_scalars(batch))
        rewrites.use_plain_sums(graph)
        if model.context == mx.cpu():
            rewrites.spell_out_layer_norms(graph)
        if model.context == mx.cpu() and "avx512bw" not in cpu_flags():
            rewrites.use_sigmoids_for_tanh(graph)
        return Program(graph.symbol(), self._weights, tilings, model.context, gradients, sequence_length), list(terms)

    def gradient(
        self, loss: Loss, gradients: FlatArrays, sequence_length: int | None, names: Collection[str]
    ) -> Gradient:
        compiled: list[tuple[Program, list[str], list[np.ndarray]]] = []

        def compute(batch: Arrays, rows: np.ndarray, weight: float) -> dict[str, float]:
            if not compiled:
                program, terms = self._training(
                    loss, batch, {name: gradients.parts[name] for name in names}, sequence_length
                )
                unreached = [part.host for name, part in gradients.parts.items() if name not in program.differentiated]
                compiled.append((program, terms, unreached))
            program, terms, unreached = compiled[0]
            sums: Any = 0
            for number, piece in enumerate(self._pieces(rows, batch[SEQUENCE_STARTS] if sequence_length else None)):
                earlier = gradients.whole.host.copy() if number else None
                (table,) = program.run(batch, piece, weight)
                sums += np.add.reduce(table[:, : len(piece)], 1, np.float64)
                gradients.whole.download()
                for gradient in unreached:  # Another loss may have written these.
                    gradient.fill(0)
                if earlier is not None:
                    gradients.whole.host += earlier
            if not len(rows):
                gradients.whole.host[:], sums = 0, np.zeros(len(terms))
            return dict(zip(terms, (sums * weight).tolist(), strict=True))

        return compute
