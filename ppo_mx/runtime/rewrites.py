"""Edits to a traced graph that keep its function and make it faster. `compiled.py` applies them in order.

Two facts explain most of them. Each of MXNet's operators has a fixed cost, which on a small network outweighs its
arithmetic, and which is highest for those that go through oneDNN. On images, the time lies in oneDNN's convolutions,
which need many channels and gain from bfloat16. A rewrite leaves alone whatever it does not recognise.
"""

import ast
from collections.abc import Collection
from typing import Any

from ppo_mx.runtime.frames import Tiling
from ppo_mx.runtime.graph import VARIABLE, Edge, EdgeShapes, Graph, Node, apply
from ppo_mx.runtime.memory import KEEP_FLOAT32

REPEATABLE = {
    "log_softmax",
    "slice_axis",
    "Reshape",
    "exp",
    "expm1",
    "square",
    "elemwise_sub",
    "_mul_scalar",
    "dot",
    "_arange",
    "expand_dims",
}
"""Operators that losses often repeat, and that draw no random numbers."""
PRECOMPUTABLE = REPEATABLE | {"amp_cast", "transpose", "clip", "BlockGrad", "elemwise_add"}
"""Operators that are applied to weights, and that keep no private copy of them."""
LAYERS = ("Convolution", "FullyConnected", "RNN")

# Fewer and cheaper operators


def skip_needless_moves(graph: Graph, shapes: EdgeShapes) -> None:
    """Drop reshapes that change nothing, and slices that only undo a concatenation.

    oneDNN takes longer to set up a reshape or a concatenation of small arrays than a dozen other operators take.
    For that reason a reshape from (B, 1) to (B,) also becomes a squeeze.
    """
    replacements: dict[Edge, Edge] = {}
    for node in graph.nodes():
        if node.op == "Reshape" and node.attrs.get("shape") in ("(-1,)", "(0, -1)"):
            source = node.inputs[0]
            if shapes[source] == shapes.get(node.output):
                replacements[node.output] = replacements.get(source, source)
            elif shapes[source][1:] == (1,):
                node.op = "squeeze"
                node.attrs = {"axis": "1"}
        node.inputs = [replacements.get(edge, edge) for edge in node.inputs]
        if node.op == "slice_axis":
            part = _concatenated_part(node, shapes)
            if part is not None:
                replacements[node.output] = part
    graph.substitute(replacements)


def _concatenated_part(node: Node, shapes: EdgeShapes) -> Edge | None:
    """Return the matrix that a slice of columns cuts back out of a concatenation, if it does just that."""
    concat = node.sources[0]
    shape = shapes.get(node.output, ())
    if concat.op != "Concat" or concat.attrs.get("dim", "1") != "1" or node.attrs["axis"] != "1" or len(shape) != 2:
        return None
    begin = 0
    for part in concat.inputs:
        if node.attrs["begin"] == str(begin) and shapes[part] == shape:
            return part
        begin += shapes[part][-1]
    return None


def simplify(graph: Graph, float32_inputs: Collection[str]) -> None:
    """Drop operators that change nothing, and compute only once what the loss has written twice."""
    replacements: dict[Edge, Edge] = {}
    seen: dict[Any, Node] = {}
    for node in graph.nodes():
        node.inputs = [replacements.get(edge, edge) for edge in node.inputs]
        flattens_again = _flattens(node) and _flattens(node.sources[0])
        casts_again = _casts_to_float32(node) and node.sources[0].name in float32_inputs
        if flattens_again or casts_again:
            replacements[node.output] = node.inputs[0]
        elif node.op in REPEATABLE:
            computation = (node.op, tuple(sorted(node.attrs.items())), tuple(node.inputs))
            first = seen.setdefault(computation, node)
            replacements[node.output] = first.output
    graph.substitute(replacements)


def _flattens(node: Node) -> bool:
    return node.op == "Reshape" and node.attrs.get("shape") == "(-1,)"


def _casts_to_float32(node: Node) -> bool:
    return node.op == "Cast" and node.attrs["dtype"] == "float32"


def block_gradients_times_zero(graph: Graph, zeros: Collection[str]) -> None:
    """Skip the backward pass of whatever is multiplied by one of the inputs in `zeros`, such as an unused term."""
    for node in graph.nodes():
        if node.op in ("elemwise_mul", "broadcast_mul") and any(source.name in zeros for source in node.sources):
            for position, source in enumerate(node.sources):
                if source.name not in zeros:
                    node.inputs[position] = apply("BlockGrad", node.inputs[position])


def _feeding_a_layer(graph: Graph) -> set[Node]:
    """Return the nodes whose results reach a later layer. That leaves out the heads and the loss."""
    found: set[Node] = set()
    for node in reversed(graph.nodes()):
        if node.op in LAYERS or node in found:
            found.update(node.sources)
    return found


def find_constants(graph: Graph, weights: Collection[str]) -> list[Edge]:
    """Return the tensors that are computed from the weights alone, so that acting need not compute them at each step.

    On a few frames, casting and rearranging the weights takes a third of the time.
    """
    sources = []
    for node in graph.nodes():
        is_weight = node.op == VARIABLE and node.name in weights
        if not is_weight and node.op not in PRECOMPUTABLE:
            sources.append(node)
    at_each_step = graph.dependents(sources)
    return [(node, output) for node, output in graph.edges_into(at_each_step) if node.op != VARIABLE]


# Layers that MXNet computes wrongly or slowly


def spell_out_prelu(graph: Graph) -> None:
    """Replace PReLU by relu(x) + slopes * (x - relu(x)). This rewrite is for correctness, and not for speed.

    In an executor, MXNet's own operator overwrites the incoming gradient before it has computed that of the slopes.
    """
    for node in graph.nodes():
        if node.op == "LeakyReLU" and node.attrs.get("act_type") == "prelu":
            source, slopes = node.inputs
            positive = apply("relu", source)
            negative = apply("elemwise_sub", source, positive)
            # There is a slope for each channel, and a vector broadcasts along the last axis.
            negative = apply("SwapAxis", negative, dim1=1, dim2=-1)
            negative = apply("broadcast_mul", negative, slopes)
            negative = apply("SwapAxis", negative, dim1=1, dim2=-1)
            graph.substitute({node.output: apply("broadcast_add", positive, negative)})


def spell_out_layer_norms(graph: Graph) -> None:
    """Replace a LayerNorm after a dense layer by matrix products. Its own backward pass costs five such layers.

    Sums and broadcasts are slow in MXNet, so each becomes a product with a vector of ones. `gemm(a, b, c, alpha)` is
    alpha a b + c, and `gemm2` has no c. Dividing by the deviation is dividing by the L2 norm, times sqrt(width).
    """
    for node in graph.nodes():
        if node.op != "LayerNorm" or node.attrs.get("axis", "-1") != "-1" or "output_mean_var" in node.attrs:
            continue
        layer = node.sources[0]
        if layer.op == "amp_cast":
            layer = layer.sources[0]
        if layer.op != "FullyConnected" or layer.attrs.get("flatten", "True") != "True":
            continue
        source, gamma, beta = node.inputs
        width = int(layer.attrs["num_hidden"])
        epsilon = float(node.attrs.get("eps", 1e-5))
        row_sums = apply("dot", source, apply("_ones", shape=(width, 1)))
        centered = apply("_linalg_gemm", row_sums, apply("_ones", shape=(1, width)), source, alpha=-1 / width)
        unit_rows = apply("L2Normalization", centered, eps=width * epsilon)
        column_of_ones = apply("ones_like", apply("BlockGrad", row_sums))
        scales = apply("_linalg_gemm2", column_of_ones, apply("expand_dims", gamma, axis=0), alpha=width**0.5)
        scaled = apply("elemwise_mul", unit_rows, scales)
        shifted = apply("_linalg_gemm", column_of_ones, apply("expand_dims", beta, axis=0), scaled)
        graph.substitute({node.output: shifted})


def use_sigmoids_for_tanh(graph: Graph) -> None:
    """Between dense layers, replace tanh(x) by 2 (sigmoid(2 x) - 1/2), with both factors moved into the weights.

    Without AVX-512 oneDNN gathers its tanh from a table, which takes over 40% of a small network's gradient.
    """
    for node in graph.nodes():
        if node.op != "Activation" or node.attrs["act_type"] != "tanh" or not _is_between_dense_layers(graph, node):
            continue
        before = node.sources[0]
        before.inputs[1:] = [_doubled(parameter) for parameter in before.inputs[1:]]
        node.attrs["act_type"] = "sigmoid"
        centered = apply("_minus_scalar", node.output, scalar=0.5)
        for layer in graph.consumers(node):
            layer.inputs[0] = centered
            layer.inputs[1] = _doubled(layer.inputs[1])


def _is_between_dense_layers(graph: Graph, node: Node) -> bool:
    """Return whether a node is the only reader of a dense layer, and is itself read only as dense layers' data."""
    before = node.sources[0]
    if before.op != "FullyConnected" or graph.consumers(before) != [node]:
        return False
    if before.output in graph.outputs or node.output in graph.outputs:
        return False
    return all(layer.op == "FullyConnected" and node.output not in layer.inputs[1:] for layer in graph.consumers(node))


def _doubled(edge: Edge) -> Edge:
    """Return twice a tensor. A weight between two tanhs is doubled twice, which takes only one operator."""
    node, _ = edge
    if node.op == "_mul_scalar":
        return apply("_mul_scalar", node.inputs[0], scalar=2 * float(node.attrs["scalar"]))
    return apply("_mul_scalar", edge, scalar=2)


# Images


def tile_first_convolutions(graph: Graph, inputs: Collection[str]) -> dict[str, Tiling]:
    """Turn each strided first convolution into one of stride 1 over tiles. Return the new, tiled inputs by name.

    oneDNN vectorises over 16 channels, so it is slow on the 4 channels of a stack of frames. An 8x8 kernel with
    stride 4 on those equals a 2x2 kernel with stride 1 on the 64 channels of their 4x4 tiles. The kernel is
    rearranged inside the graph, so stored weights keep their shape. It also takes over the input's scale, such as
    1 / 255, which saves a pass over the frames.
    """
    variables: dict[Tiling, Node] = {}
    for layer in graph.nodes():
        size = _tile_size(layer)
        if size == 1:
            continue
        source, scale, centered = _look_through_preprocessing(layer.sources[0])
        if source.op != VARIABLE or source.name not in inputs:
            continue
        tiling = Tiling(source.name, size, centered)
        if tiling not in variables:
            variables[tiling] = Node(VARIABLE, f"tiles:{len(variables)}")

        height, width = _sizes(layer, "kernel", default=1)
        rows = height // size
        columns = width // size
        kernel = apply("Reshape", layer.inputs[1], shape=(0, 0, rows, size, columns, size))
        kernel = apply("transpose", kernel, axes=(0, 1, 3, 5, 2, 4))
        kernel = apply("Reshape", kernel, shape=(0, -1, rows, columns))
        layer.inputs[0] = variables[tiling].output
        layer.inputs[1] = apply("_mul_scalar", kernel, scalar=scale)
        layer.attrs.update(kernel=str((rows, columns)), stride="(1, 1)")
    return {node.name: tiling for tiling, node in variables.items()}


def _tile_size(node: Node) -> int:
    """Return the stride of a plain 2D convolution whose kernel is made of whole square tiles, and otherwise 1."""
    if node.op != "Convolution" or node.attrs.get("num_group", "1") != "1":
        return 1
    if _sizes(node, "pad", default=0) != (0, 0) or _sizes(node, "dilate", default=1) != (1, 1):
        return 1
    stride = _sizes(node, "stride", default=1)
    size = stride[0]
    if stride != (size, size) or any(extent % size for extent in _sizes(node, "kernel", default=1)):
        return 1
    return size


def _sizes(convolution: Node, attribute: str, default: int) -> tuple[int, ...]:
    """Return an attribute that has a number for each axis of the image."""
    sizes = tuple(ast.literal_eval(convolution.attrs.get(attribute, "()")))
    return sizes or (default, default)


def _look_through_preprocessing(node: Node) -> tuple[Node, float, bool]:
    """Walk back over casts, scalings and centrings. Return the node before them, their scale, and if any centres."""
    scale = 1.0
    centered = False
    while True:
        if node.op == "_mul_scalar":
            scale *= float(node.attrs["scalar"])
        elif node.op == "_div_scalar":
            scale *= float(node.attrs["scalar"]) ** -1
        elif _subtracts_image_mean(node):
            centered = True
        elif not _casts_to_float32(node):
            return node, scale, centered
        node = node.sources[0]


def _subtracts_image_mean(node: Node) -> bool:
    if node.op != "broadcast_sub":
        return False
    mean = node.sources[1]
    return (
        mean.op == "mean"
        and mean.inputs[0] == node.inputs[0]
        and mean.attrs.get("axis") == "(1, 2, 3)"
        and mean.attrs.get("keepdims") == "True"
        and "exclude" not in mean.attrs
    )


def bfloat16_layers(graph: Graph) -> list[Node]:
    """Return the trunk's layers. A first dense layer is left out, as bfloat16 would round the observations."""
    in_trunk = _feeding_a_layer(graph)
    layers = graph.layers()
    after_a_layer = graph.dependents(layers)
    chosen = []
    for layer in layers:
        reads_observations = layer.op == "FullyConnected" and layer.sources[0] not in after_a_layer
        if layer in in_trunk and KEEP_FLOAT32 not in layer.attrs and not reads_observations:
            chosen.append(layer)
    return chosen


def use_bfloat16(graph: Graph, bfloat16_inputs: Collection[str]) -> None:
    """Compute the `bfloat16_layers` in bfloat16. Weights, heads, memory and losses stay float32.

    A ReLU, a tanh or a residual sum stays in bfloat16 if its inputs are, which saves two casts. A cast is put wherever
    the two types meet.
    """
    in_trunk = _feeding_a_layer(graph)
    in_bfloat16 = {node for name, node in graph.variables().items() if name in bfloat16_inputs}
    in_bfloat16.update(bfloat16_layers(graph))

    def cast(edge: Edge, to_bfloat16: bool) -> Edge:
        is_bfloat16 = edge[0] in in_bfloat16
        if is_bfloat16 == to_bfloat16:
            return edge
        return apply("amp_cast", edge, dtype="bfloat16" if to_bfloat16 else "float32")

    for node in graph.nodes():
        is_activation = node.op == "Activation" and node.attrs["act_type"] in ("relu", "tanh")
        is_residual_sum = node.op == "elemwise_add" and node in in_trunk
        if (is_activation or is_residual_sum) and in_bfloat16.issuperset(node.sources):
            in_bfloat16.add(node)
        node.inputs = [cast(edge, to_bfloat16=node in in_bfloat16) for edge in node.inputs]
    graph.outputs = [cast(edge, to_bfloat16=False) for edge in graph.outputs]
