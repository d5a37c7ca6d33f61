"""Edits to a traced network that keep its function and make it faster."""

import ast
import itertools
from collections.abc import Collection, Mapping
from typing import Any

from ppo_mx.runtime.compiled.frames import Tiling
from ppo_mx.runtime.graph import Edge, Graph, Node, apply
from ppo_mx.runtime.memory import KEEP_FLOAT32

REPEATABLE = {"log_softmax", "slice_axis", "Reshape", "exp", "expm1", "square", "elemwise_sub", "_mul_scalar"}
"""Operators that losses often repeat, and that draw no random numbers."""
PREPARABLE = {*REPEATABLE, "amp_cast", "transpose", "clip", "BlockGrad", "elemwise_add"}
"""Operators that are applied to weights, and that keep no copy of them."""
LAYERS = ("Convolution", "FullyConnected", "RNN")


def simplify(graph: Graph, float32_inputs: Collection[str]) -> None:
    """Drop what changes nothing, and compute once what is written twice. On a small network each operator counts."""
    same: dict[Edge, Edge] = {}
    first: dict[Any, Node] = {}
    for node in graph.nodes():
        node.inputs = [same.get(edge, edge) for edge in node.inputs]
        source = node.inputs[0][0] if node.inputs else node
        flattens_again = all(each.op == "Reshape" and each.attrs.get("shape") == "(-1,)" for each in (node, source))
        if flattens_again or (node.op == "Cast" and node.attrs["dtype"] == "float32" and source.name in float32_inputs):
            same[node, 0] = node.inputs[0]
        elif node.op in REPEATABLE:
            key = node.op, tuple(sorted(node.attrs.items())), tuple(node.inputs)
            same[node, 0] = first.setdefault(key, node), 0
    graph.outputs = [same.get(edge, edge) for edge in graph.outputs]


def skip_needless_moves(graph: Graph, shapes: Mapping[Edge, tuple[int, ...]]) -> None:
    """oneDNN takes longer to set up a reshape or a concatenation of small arrays than a dozen other operators take."""
    same: dict[Edge, Edge] = {}
    for node in graph.nodes():
        before, after = shapes.get(node.inputs[0]) if node.inputs else None, shapes.get((node, 0))
        node.inputs = [same.get(edge, edge) for edge in node.inputs]
        if node.op == "Reshape" and before and node.attrs.get("shape") in ("(-1,)", "(0, -1)"):
            if before == after:
                same[node, 0] = node.inputs[0]
            elif before[1:] == (1,):
                node.op, node.attrs = "squeeze", {"axis": "1"}
        elif node.op == "slice_axis" and (joined := node.inputs[0][0]).op == "Concat" and after:
            begins = itertools.accumulate((shapes[edge][-1] for edge in joined.inputs), initial=0)
            for edge, begin in zip(joined.inputs, begins, strict=False):
                is_part = (node.attrs["begin"], after) == (str(begin), shapes[edge])
                if is_part and len(after) == 2 and node.attrs["axis"] == joined.attrs.get("dim", "1") == "1":
                    same[node, 0] = edge
    graph.outputs = [same.get(edge, edge) for edge in graph.outputs]


def block_gradients_times_zero(graph: Graph, zeros: Collection[str]) -> None:
    """A term whose weight is 0 for now needs no backward pass."""
    for node in graph.nodes():
        if node.op in ("elemwise_mul", "broadcast_mul") and any(source.name in zeros for source, _ in node.inputs):
            node.inputs = [edge if edge[0].name in zeros else apply("BlockGrad", edge) for edge in node.inputs]


def spell_out_prelu(graph: Graph) -> None:
    """In an executor, MXNet's own operator overwrites the incoming gradient before it has computed the slope's."""
    for node in graph.nodes():
        if node.op == "LeakyReLU" and node.attrs.get("act_type") == "prelu":
            source, slopes = node.inputs
            positive = apply("relu", source)
            channels_last = apply("SwapAxis", apply("elemwise_sub", source, positive), dim1=1, dim2=-1)
            negative = apply("SwapAxis", apply("broadcast_mul", channels_last, slopes), dim1=1, dim2=-1)
            graph.substitute({(node, 0): apply("broadcast_add", positive, negative)})


def spell_out_layer_norms(graph: Graph) -> None:
    """After a dense layer, take LayerNorm's sums as matrix products. Its own backward pass costs five such layers."""
    for node in graph.nodes():
        if node.op != "LayerNorm" or node.attrs.get("axis", "-1") != "-1" or "output_mean_var" in node.attrs:
            continue
        source, gamma, beta = node.inputs
        layer = source[0].inputs[0][0] if source[0].op == "amp_cast" else source[0]
        if layer.op == "FullyConnected" and layer.attrs.get("flatten", "True") == "True":
            width = int(layer.attrs["num_hidden"])
            sums = apply("dot", source, apply("_ones", shape=(width, 1)))
            centered = apply("_linalg_gemm", sums, apply("_ones", shape=(1, width)), source, alpha=-1 / width)
            unit = apply("L2Normalization", centered, eps=width * float(node.attrs.get("eps", 1e-5)))
            each_row = apply("ones_like", apply("BlockGrad", sums))
            scales = apply("_linalg_gemm2", each_row, apply("expand_dims", gamma, axis=0), alpha=width**0.5)
            scaled = apply("elemwise_mul", unit, scales)
            graph.substitute({(node, 0): apply("_linalg_gemm", each_row, apply("expand_dims", beta, axis=0), scaled)})


def _feeding_a_layer(graph: Graph) -> set[Node]:
    found: set[Node] = set()
    for node in reversed(graph.nodes()):
        if node.op in LAYERS or node in found:
            found.update(source for source, _ in node.inputs)
    return found


def use_plain_sums(graph: Graph) -> None:
    """Give the loss's sums to MXNet's own kernel. Their arrays are small, and oneDNN is slow to set up."""
    for node in set(graph.nodes()) - _feeding_a_layer(graph):
        if node.op == "elemwise_add":
            node.op = "broadcast_add"


def _doubled(edge: Edge) -> Edge:
    node = edge[0]
    if node.op == "_mul_scalar":
        return apply("_mul_scalar", *node.inputs, scalar=2 * float(node.attrs["scalar"]))
    return apply("_mul_scalar", edge, scalar=2)


def use_sigmoids_for_tanh(graph: Graph) -> None:
    """Between dense layers, tanh(x) is 2 (sigmoid(2 x) - 1/2) with both factors moved into the layers' weights.

    Without AVX-512 oneDNN gathers its tanh from a table, which takes over 40% of a small network's gradient.
    """
    for node in graph.nodes():
        if node.op != "Activation" or node.attrs["act_type"] != "tanh":
            continue
        before, after = node.inputs[0][0], graph.consumers(node)
        between_layers = all(layer.op == "FullyConnected" for layer in (before, *after))
        read_elsewhere = graph.consumers(before) != [node] or {(before, 0), (node, 0)} & {*graph.outputs}
        if between_layers and not read_elsewhere and all((node, 0) not in layer.inputs[1:] for layer in after):
            before.inputs[1:] = map(_doubled, before.inputs[1:])
            node.attrs["act_type"] = "sigmoid"
            centered = apply("_minus_scalar", (node, 0), scalar=0.5)
            for layer in after:
                layer.inputs[:2] = centered, _doubled(layer.inputs[1])


def _pair(node: Node, attribute: str, default: int) -> tuple[int, ...]:
    return tuple(ast.literal_eval(node.attrs.get(attribute, "()"))) or (default, default)


def _scaling(node: Node) -> float | None:
    """The factor by which a node multiplies float32 input, if that is all it does."""
    if node.op == "Cast" and node.attrs["dtype"] == "float32":
        return 1.0
    if node.op in ("_mul_scalar", "_div_scalar"):
        return float(node.attrs["scalar"]) ** (1 if node.op == "_mul_scalar" else -1)
    return None


def _centers(node: Node) -> bool:
    """Whether it subtracts each picture's mean."""
    if node.op != "broadcast_sub":
        return False
    mean = node.inputs[1][0]
    options = {name: mean.attrs.get(name) for name in ("axis", "keepdims", "exclude")}
    over_picture = options == {"axis": "(1, 2, 3)", "keepdims": "True", "exclude": None}
    return mean.op == "mean" and over_picture and mean.inputs[0] == node.inputs[0]


def _tiling_of(layer: Node) -> tuple[Tiling, float] | None:
    """For a convolution that reads a variable which has at most been scaled and centred. Also the scale."""
    node, scale, centered = layer.inputs[0][0], 1.0, False
    while _centers(node) or _scaling(node) is not None:
        scale, centered = scale * (1.0 if _centers(node) else _scaling(node) or 0.0), centered or _centers(node)
        node = node.inputs[0][0]
    return (Tiling(node.name, _tile_size(layer), centered), scale) if node.op == "null" else None


def _tile_size(node: Node) -> int:
    """The stride of a convolution whose kernel is made of whole stride x stride tiles; otherwise 1."""
    if node.op != "Convolution" or node.attrs.get("num_group", "1") != "1":
        return 1
    kernel, stride = _pair(node, "kernel", 1), _pair(node, "stride", 1)
    plain = _pair(node, "pad", 0) == (0, 0) and _pair(node, "dilate", 1) == (1, 1)
    return stride[0] if plain and stride[0] == stride[1] and not any(k % stride[0] for k in kernel) else 1


def tile_first_convolutions(graph: Graph, inputs: Collection[str]) -> dict[str, Tiling]:
    """Turn each strided first convolution into a stride-1 one over tiles, which are a new variable.

    oneDNN vectorises over 16 channels, so it is slow on 4 channels and fast on the 64 of a tiled stack.
    The input's scale moves into the kernel, which saves a pass over the frames. Stored weights keep their shape.
    """
    variables: dict[Tiling, Node] = {}
    for layer in graph.nodes():
        found = _tiling_of(layer) if _tile_size(layer) > 1 else None
        if found is None or found[0].source not in inputs:
            continue
        tiling, scale = found
        rows, columns = (extent // tiling.size for extent in _pair(layer, "kernel", 1))
        kernel = apply("Reshape", layer.inputs[1], shape=(0, 0, rows, tiling.size, columns, tiling.size))
        kernel = apply("transpose", kernel, axes=(0, 1, 3, 5, 2, 4))
        kernel = apply("Reshape", kernel, shape=(0, -1, rows, columns))
        tiles = variables.setdefault(tiling, Node("null", f"tiles:{len(variables)}"))
        layer.inputs[:2] = [(tiles, 0), apply("_mul_scalar", kernel, scalar=scale)]
        layer.attrs.update(kernel=str((rows, columns)), stride="(1, 1)")
    return {node.name: tiling for tiling, node in variables.items()}


def use_bfloat16(graph: Graph, narrow_inputs: Collection[str]) -> None:
    """Compute every convolution and dense layer but the heads in bfloat16. Weights stay float32."""
    nodes, feeding_a_layer = graph.nodes(), _feeding_a_layer(graph)
    narrow = {node for node in nodes if node.name in narrow_inputs}

    def converted(edge: Edge, to_narrow: bool) -> Edge:
        if (edge[0] in narrow) == to_narrow:
            return edge
        return apply("amp_cast", edge, dtype="bfloat16" if to_narrow else "float32")

    for node in nodes:
        is_relu = node.op == "Activation" and node.attrs["act_type"] == "relu"
        is_skip_sum = node.op == "elemwise_add" and node in feeding_a_layer
        follows_inputs = (is_relu or is_skip_sum) and all(source in narrow for source, _ in node.inputs)
        is_inner_layer = node.op in LAYERS and node.op != "RNN" and node in feeding_a_layer
        if follows_inputs or (is_inner_layer and KEEP_FLOAT32 not in node.attrs):
            narrow.add(node)
        node.inputs = [converted(edge, node in narrow) for edge in node.inputs]
    graph.outputs = [converted(edge, False) for edge in graph.outputs]


def split_off_constants(graph: Graph, weights: Collection[str]) -> tuple[list[str], Any]:
    """Replace what depends on the weights alone by variables. Return their names, and a Symbol that computes them.

    On a few frames, casting the weights takes a third of the time, and they stay the same through a rollout.
    """
    varying = graph.dependents(
        node for node in graph.nodes() if (node.name not in weights if node.op == "null" else node.op not in PREPARABLE)
    )
    read = (edge for node in graph.nodes() if node in varying for edge in node.inputs)
    constants = list(dict.fromkeys(edge for edge in read if edge[0] not in varying and edge[0].op != "null"))
    preparation = graph.symbol(constants)
    variables = {constant: (Node("null", f"constant:{number}"), 0) for number, constant in enumerate(constants)}
    graph.substitute(variables)
    return [node.name for node, _ in variables.values()], preparation
