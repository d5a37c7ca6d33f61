"""The network through MXNet's exporter, with what that translates wrongly taken out of its way."""

import math
from typing import Any

import onnx

from ppo_mx.arrays import Arrays
from ppo_mx.errors import InputError
from ppo_mx.export.builder import OPSET, Builder
from ppo_mx.runtime.engine import mx
from ppo_mx.runtime.graph import Edge, Graph, Node, apply
from ppo_mx.runtime.model import Model


def _fold_constants(graph: Graph, weights: Arrays) -> Arrays:
    """Compute all that depends on weights alone. The exporter gets `1 - weight` and its like wrong."""
    varying = graph.dependents(node for name, node in graph.variables().items() if name not in weights)
    edges = [edge for node in varying for edge in node.inputs if edge[0] not in varying]
    stored = graph.dependents(node for name, node in graph.variables().items() if name in weights)
    folded = list(
        dict.fromkeys(edge for node in graph.nodes() for edge in node.inputs if edge in edges and edge[0] in stored)
    )
    if not folded:
        return {}
    symbol = graph.symbol(folded)
    executor = symbol.bind(mx.cpu(), {name: mx.nd.array(weights[name]) for name in symbol.list_arguments()})
    values = {f"constant{number}": output.asnumpy() for number, output in enumerate(executor.forward())}
    graph.substitute({edge: (Node("null", name), 0) for edge, name in zip(folded, values, strict=True)})
    return values


def _simpler(node: Node) -> Edge | None:
    """The same function, in operators that the exporter knows."""
    source = node.inputs[0] if node.inputs else (node, 0)
    if node.op == "broadcast_like" and node.attrs.get("rhs_axes") in ("(0,)", "[0]"):
        column = apply("slice_axis", apply("Flatten", node.inputs[1]), axis=1, begin=0, end=1)
        return apply("broadcast_add", apply("_mul_scalar", column, scalar=0), source)
    if node.op == "log_softmax" and node.attrs.get("temperature") == "1.0":
        return apply("log_softmax", source, axis=node.attrs.get("axis", -1))
    if node.op == "rsqrt":
        return apply("reciprocal", apply("sqrt", source))
    if node.op in ("Activation", "softsign") and node.attrs.get("act_type", node.op) == "softsign":
        return apply("elemwise_div", source, apply("_plus_scalar", apply("abs", source), scalar=1))
    return None


def add_network(
    builder: Builder, model: Model, inputs: dict[str, str], names: list[str], prefix: str = "network"
) -> dict[str, str]:
    """The named outputs, each as (B, width). The exporter keeps no order among several, so it gets them as one."""
    graph, weights = Graph(model.symbol), model.state()
    graph.outputs = [graph.outputs[model.output_names.index(name)] for name in names]
    shapes = graph.shapes(model.shapes(1))
    widths = [math.prod(shapes[edge]) for edge in graph.outputs]
    flat = [apply("Reshape", edge, shape=(-1, width)) for edge, width in zip(graph.outputs, widths, strict=True)]
    graph.outputs = [apply("Concat", *flat, dim=1, num_args=len(flat))]
    constants = _fold_constants(graph, weights)
    for node in graph.nodes():
        if simpler := _simpler(node):
            graph.substitute({(node, 0): simpler})
    used = [name for name in graph.symbol().list_arguments() if name in inputs]
    exported = _export(graph.symbol(), constants, [model.input_shapes[name] for name in used])
    exported = onnx.compose.add_prefix_graph(exported, f"{prefix}/")
    for name in used:
        builder.apply("Identity", inputs[name], name=f"{prefix}/{name}")
    builder.nodes.extend(exported.node)
    builder.constants.extend(exported.initializer)
    ends = [sum(widths[: number + 1]) for number in range(len(widths))]
    table = exported.output[0].name
    return {
        name: builder.columns(table, end - width, end) for name, width, end in zip(names, widths, ends, strict=True)
    }


def _export(symbol: Any, constants: Arrays, shapes: list[tuple[int, ...]]) -> Any:
    checker = onnx.checker.DEFAULT_CONTEXT
    newest, checker.opset_imports = checker.opset_imports, {"": OPSET}  # The exporter checks against this.
    try:
        return mx.onnx.mx2onnx._export_onnx.MXNetGraph().create_onnx_graph_proto(
            symbol,
            {name: mx.nd.array(array) for name, array in constants.items()},
            [(1, *shape) for shape in shapes],
            [onnx.TensorProto.FLOAT] * len(shapes),
            opset_version=OPSET,
            dynamic_input_shapes=[(None, *shape) for shape in shapes],
        )
    except Exception as error:  # It raises many kinds.
        raise InputError(f"MXNet cannot export this network: {error}") from None
    finally:
        checker.opset_imports = newest
