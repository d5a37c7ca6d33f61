"""The size of a network's arithmetic, which decides how many threads pay, and whether bfloat16 does."""

import math
from collections.abc import Iterable

from ppo_mx.runtime.graph import Graph, Node
from ppo_mx.runtime.model import Model
from ppo_mx.runtime.rewrites import bfloat16_layers

MULTIPLY_ADDS_PER_THREAD = 5_000_000  # in one pass over a batch. With less, a layer ends before a thread has woken.
BFLOAT16_MULTIPLY_ADDS = 250_000  # for one sample. With less, the casts cost what the products gain.


def multiply_adds(model: Model, graph: Graph, layers: Iterable[Node]) -> int:
    """Count what these layers of the model's graph compute for one sample."""
    shapes = graph.shapes(model.shapes(1))
    total = 0
    for layer in layers:
        weight = layer.inputs[1]
        total += math.prod(shapes[layer.output]) * math.prod(shapes[weight][1:])
    return total


def all_multiply_adds(model: Model) -> int:
    """Count what the whole network computes for one sample. Without a graph, each weight counts once."""
    if model.symbol is None:
        return sum(weight.host.size for weight in model.weights.values())
    graph = Graph(model.symbol)
    return multiply_adds(model, graph, graph.layers())


def useful_threads(batch_multiply_adds: int) -> int:
    return max(batch_multiply_adds // MULTIPLY_ADDS_PER_THREAD, 1)


def gains_from_bfloat16(model: Model) -> bool:
    graph = Graph(model.symbol)
    return multiply_adds(model, graph, bfloat16_layers(graph)) >= BFLOAT16_MULTIPLY_ADDS
