"""Edits to a traced network that keep its function and make it faster."""

import ast
import copy

from ppo_mx.backend.compiled.frames import Tiling
from ppo_mx.backend.graph import Edge, Graph, Node, apply

OBSERVATIONS = "observations"
WEIGHT_PREPARATIONS = {"Reshape", "transpose", "_mul_scalar", "amp_cast"}


def _pair(node: Node, attribute: str, default: int) -> tuple[int, ...]:
    return tuple(ast.literal_eval(node.attrs.get(attribute, "()"))) or (default, default)


def _scaling(node: Node) -> float | None:
    """The factor by which a node multiplies float32 input, if that is all it does."""
    if node.op == "Cast" and node.attrs["dtype"] == "float32":
        return 1.0
    if node.op in ("_mul_scalar", "_div_scalar"):
        return float(node.attrs["scalar"]) ** (1 if node.op == "_mul_scalar" else -1)
    return None


def _first_layers(graph: Graph, node: Node, scale: float = 1.0) -> list[tuple[Node, float]]:
    """The nodes that first do more with `node` than scale it, each with the scale so far."""
    found = []
    for consumer in graph.consumers(node):
        factor = _scaling(consumer)
        found += [(consumer, scale)] if factor is None else _first_layers(graph, consumer, scale * factor)
    return found


def _tile_size(node: Node) -> int:
    """The stride of a convolution whose kernel is made of whole stride x stride tiles; otherwise 1."""
    if node.op != "Convolution" or node.attrs.get("num_group", "1") != "1":
        return 1
    kernel, stride = _pair(node, "kernel", 1), _pair(node, "stride", 1)
    plain = _pair(node, "pad", 0) == (0, 0) and _pair(node, "dilate", 1) == (1, 1)
    return stride[0] if plain and stride[0] == stride[1] and not any(k % stride[0] for k in kernel) else 1


def tile_first_convolution(graph: Graph) -> Tiling:
    """Turn a strided first convolution into a stride-1 one over tiles, and fold the input's scale into it.

    oneDNN vectorises over 16 channels, so it is slow on 4 channels and fast on the 64 of a tiled stack.
    Scaling the kernel saves a pass over the frames. The stored weights keep their shape.
    """
    source = next((node for node in graph.nodes() if node.name == OBSERVATIONS), None)
    layers = _first_layers(graph, source) if source else []
    sizes = {_tile_size(layer) for layer, _ in layers}
    if source is None or len(sizes) != 1 or sizes == {1}:
        return Tiling()
    size = sizes.pop()
    for layer, scale in layers:
        rows, columns = (extent // size for extent in _pair(layer, "kernel", 1))
        kernel = apply("Reshape", layer.inputs[1], shape=(0, 0, rows, size, columns, size))
        kernel = apply("transpose", kernel, axes=(0, 1, 3, 5, 2, 4))
        kernel = apply("Reshape", kernel, shape=(0, -1, rows, columns))
        layer.inputs[:2] = [(source, 0), apply("_mul_scalar", kernel, scalar=scale)]
        layer.attrs.update(kernel=str((rows, columns)), stride="(1, 1)")
    return Tiling(size)


def use_bfloat16(graph: Graph, bfloat16_input: bool = False) -> None:
    """Compute every convolution and dense layer but the heads in bfloat16. Weights stay float32."""
    nodes = graph.nodes()
    layers = {node for node in nodes if node.op in ("Convolution", "FullyConnected")}
    feeding_a_layer: set[Node] = set()
    for node in reversed(nodes):
        if node in layers or node in feeding_a_layer:
            feeding_a_layer.update(source for source, _ in node.inputs)
    narrow = {node for node in nodes if bfloat16_input and node.name == OBSERVATIONS}

    def converted(edge: Edge, to_narrow: bool) -> Edge:
        if (edge[0] in narrow) == to_narrow:
            return edge
        return apply("amp_cast", edge, dtype="bfloat16" if to_narrow else "float32")

    for node in nodes:
        is_relu = node.op == "Activation" and node.attrs["act_type"] == "relu"
        stays_narrow = is_relu and node.inputs[0][0] in narrow
        if stays_narrow or (node in layers and node in feeding_a_layer):
            narrow.add(node)
        node.inputs = [converted(edge, node in narrow) for edge in node.inputs]
    graph.outputs = [converted(edge, False) for edge in graph.outputs]


def split_off_weight_casts(graph: Graph) -> tuple[list[str], Graph]:
    """Replace each cast of a weight by a variable. Return their names, and a graph that computes them.

    On a few frames, casting the weights takes a third of the time, and they stay the same through a rollout.
    """
    fixed: set[Node] = set()
    for node in graph.nodes():
        is_weight = node.op == "null" and node.name != OBSERVATIONS
        if is_weight or (node.op in WEIGHT_PREPARATIONS and node.inputs[0][0] in fixed):
            fixed.add(node)
    casts = [node for node in graph.nodes() if node in fixed and node.op == "amp_cast"]
    variables = {node: Node("null", f"cast_weight_{number}") for number, node in enumerate(casts)}
    for node in graph.nodes():
        node.inputs = [(variables.get(source, source), output) for source, output in node.inputs]
    preparation = copy.copy(graph)
    preparation.outputs = [(node, 0) for node in casts]
    return [variable.name for variable in variables.values()], preparation
