"""A model's forward pass as one operator that Gluon's autograd records, as it does a hybridized block.

Its graph has the fast path's rewrites, and images that come from NumPy are tiled as they are there.
"""

from collections.abc import Callable, Collection, Mapping

import numpy as np

from ppo_mx.arrays import Arrays, Tensor
from ppo_mx.runtime import rewrites
from ppo_mx.runtime.engine import Buffer, mx
from ppo_mx.runtime.graph import Graph, with_broadcasting
from ppo_mx.runtime.model import TRACED_ROWS, Model


class Hybrid:
    """Runs traced `outputs` on any weights of the model's shapes. The inputs in `from_numpy` will be NumPy's."""

    def __init__(self, model: Model, outputs: Mapping[str, Tensor], from_numpy: Collection[str]) -> None:
        self._context = model.context
        self._output_names = list(outputs)
        symbol = model.renamed(mx.sym.Group(list(outputs.values())))
        graph = Graph(with_broadcasting(symbol, model.shapes(TRACED_ROWS)))
        rewrites.simplify(graph, model.input_shapes)
        rewrites.spell_out_prelu(graph)
        self._tilings = rewrites.tile_first_convolutions(graph, from_numpy)
        if model.context == mx.cpu():
            rewrites.spell_out_layer_norms(graph)
        symbol = graph.symbol()
        self._input_names = symbol.list_inputs()
        self._operator = mx.nd.CachedOp(symbol)

    def __call__(
        self, weights: Mapping[str, Tensor], tensor: Callable[[str], Tensor], arrays: Arrays, rows: np.ndarray
    ) -> dict[str, Tensor]:
        """Return the outputs. `tensor` gives an input by name, and tiles are made from those `rows` of `arrays`."""
        inputs = []
        for name in self._input_names:
            if name in weights:
                inputs.append(weights[name])
            elif name in self._tilings:
                inputs.append(self._tiles(name, arrays, rows))
            else:
                inputs.append(tensor(name))
        return dict(zip(self._output_names, self._operator(*inputs), strict=True))

    def _tiles(self, name: str, arrays: Arrays, rows: np.ndarray) -> Tensor:
        """Return tiles in new memory, since the backward pass of an earlier call may still need the last ones."""
        tiling = self._tilings[name]
        images = arrays[tiling.source]
        buffer = Buffer.zeros((len(rows), *tiling.shape(images.shape[1:])), self._context)
        tiling.write(images, rows, buffer.host)
        buffer.upload()
        return buffer.device
