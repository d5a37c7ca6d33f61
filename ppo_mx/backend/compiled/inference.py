"""A network's outputs for a batch of any size."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ppo_mx.backend.compiled.frames import Tiling
from ppo_mx.backend.compiled.program import Program
from ppo_mx.backend.compiled.rewrites import OBSERVATIONS, split_off_weight_casts
from ppo_mx.backend.engine import mx
from ppo_mx.backend.graph import Graph


class Inference:
    """In float32 it reads the live weights. In bfloat16 it reads copies, which `cast_weights` renews."""

    def __init__(
        self, symbol: Any, weights: Mapping[str, Any], observation_shape: tuple[int, ...], tiling: Tiling, context: Any
    ) -> None:
        outputs, values = symbol
        graph = Graph(mx.sym.concat(outputs, values.reshape((-1, 1)), dim=1))
        names, preparation = split_off_weight_casts(graph)
        self._caster = None
        if names:
            casts = preparation.symbol()
            self._caster = casts.bind(context, {name: weights[name] for name in casts.list_arguments()})
            weights = {**weights, **dict(zip(names, self._caster.outputs, strict=True))}
        self._program = Program(graph.symbol(), weights, observation_shape, tiling, context)

    def cast_weights(self) -> None:
        if self._caster:
            self._caster.forward(is_train=True)

    def __call__(self, observations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        step = self._program.piece_rows
        pieces = [observations[start : start + step] for start in range(0, len(observations), step)]
        table = np.concatenate([self._program.run({OBSERVATIONS: piece}, {})[: len(piece)] for piece in pieces])
        return table[:, :-1], table[:, -1]
