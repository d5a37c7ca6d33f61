"""Building an ONNX graph, and translating a traced network into it with MXNet's exporter.

That exporter gets some operators wrong or lacks them, so they are taken out of the network first.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ppo_mx.arrays import Arrays
from ppo_mx.errors import InputError
from ppo_mx.runtime.engine import mx
from ppo_mx.runtime.graph import Edge, Graph, Node, apply
from ppo_mx.runtime.model import Model

# The newest that MXNet's exporter writes.
OPSET = 13
IR_VERSION = 7


class Builder:
    """An ONNX graph that is written an operator at a time. A tensor is its name, and a shape leaves out the batch."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._unused_names = (f"ppo_mx/{number}" for number in itertools.count())

    def input(self, name: str, dtype: Any, shape: tuple[int, ...]) -> str:
        """Declare an input of the model, and return it."""
        self._inputs.append(_value_info(name, dtype, shape))
        return name

    def output(self, name: str, tensor: str, dtype: Any, shape: tuple[int, ...]) -> None:
        """Make a tensor an output of the model, in the given type and shape."""
        reshaped = self.apply("Reshape", tensor, [-1, *shape])
        self.cast(reshaped, dtype, name)
        self._outputs.append(_value_info(name, dtype, shape))

    def apply(self, operator: str, *inputs: Any, name: str | None = None, **attributes: Any) -> str:
        """Add an operator, and return its result. An input that is not a tensor's name becomes a constant."""
        tensors = [self._as_tensor(value) for value in inputs]
        if name is None:
            name = next(self._unused_names)
        self.nodes.append(helper.make_node(operator, tensors, [name], **attributes))
        return name

    def cast(self, tensor: str, dtype: Any, name: str | None = None) -> str:
        return self.apply("Cast", tensor, name=name, to=_element_type(dtype))

    def clip(self, tensor: str, limit: float) -> str:
        return self.apply("Clip", tensor, np.float32(-limit), np.float32(limit))

    def columns(self, tensor: str, begin: int, end: int) -> str:
        return self.apply("Slice", tensor, [begin], [end], [1])

    def model(self) -> onnx.ModelProto:
        graph = helper.make_graph(self.nodes, "ppo_mx_policy", self._inputs, self._outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)

    def _as_tensor(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        name = next(self._unused_names)
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def _element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _value_info(name: str, dtype: Any, shape: tuple[int, ...]) -> Any:
    return helper.make_tensor_value_info(name, _element_type(dtype), ["batch", *shape])


def add_network(
    builder: Builder, model: Model, inputs: dict[str, str], names: Sequence[str], prefix: str = "network"
) -> dict[str, str]:
    """Add a model that reads the tensors in `inputs`. Return its named outputs, each as (B, width)."""
    graph = model.subgraph(names)
    widths = _concatenate_outputs(graph, model)
    constants = _fold_constants(graph, model.state())
    for node in graph.nodes():
        replacement = _exportable_form(node)
        if replacement is not None:
            graph.substitute({node.output: replacement})

    symbol = graph.symbol()
    used_inputs = [name for name in symbol.list_arguments() if name in inputs]
    exported = _run_exporter(symbol, constants, [model.input_shapes[name] for name in used_inputs])
    exported = onnx.compose.add_prefix_graph(exported, f"{prefix}/")
    for name in used_inputs:
        builder.apply("Identity", inputs[name], name=f"{prefix}/{name}")
    builder.nodes.extend(exported.node)
    # MXNet's LayerNorm leaves unused constants behind, and onnxruntime warns of each.
    read_names = {name for node in exported.node for name in node.input}
    builder.constants.extend(constant for constant in exported.initializer if constant.name in read_names)

    outputs = {}
    begin = 0
    for name, width in zip(names, widths, strict=True):
        outputs[name] = builder.columns(exported.output[0].name, begin, begin + width)
        begin += width
    return outputs


def _concatenate_outputs(graph: Graph, model: Model) -> list[int]:
    """Join the outputs into one matrix, since the exporter keeps no order among several. Return their widths."""
    shapes = graph.shapes(model.shapes(1))
    widths = [math.prod(shapes[edge]) for edge in graph.outputs]
    matrices = [apply("Reshape", edge, shape=(-1, width)) for edge, width in zip(graph.outputs, widths, strict=True)]
    graph.outputs = [apply("Concat", *matrices, dim=1, num_args=len(matrices))]
    return widths


def _fold_constants(graph: Graph, weights: Arrays) -> Arrays:
    """Compute all that depends on weights alone, and return it by name. The exporter gets `1 - weight` wrong."""
    variables = graph.variables()
    from_inputs = graph.dependents(node for name, node in variables.items() if name not in weights)
    from_weights = graph.dependents(node for name, node in variables.items() if name in weights)
    edges = [(node, output) for node, output in graph.edges_into(from_inputs) if node in from_weights]
    if not edges:
        return {}
    names, symbol = graph.cut_off(edges, "constant")
    executor = symbol.bind(mx.cpu(), {name: mx.nd.array(weights[name]) for name in symbol.list_arguments()})
    return {name: value.asnumpy() for name, value in zip(names, executor.forward(), strict=True)}


def _exportable_form(node: Node) -> Edge | None:
    """Return the node's function in operators that the exporter knows, or None if it needs no change."""
    if not node.inputs:
        return None
    source = node.inputs[0]
    if node.op == "broadcast_like" and node.attrs.get("rhs_axes") in ("(0,)", "[0]"):
        # Adding a column of zeros repeats the source for each row of the batch.
        column = apply("slice_axis", apply("Flatten", node.inputs[1]), axis=1, begin=0, end=1)
        return apply("broadcast_add", apply("_mul_scalar", column, scalar=0), source)
    if node.op == "log_softmax" and node.attrs.get("temperature") == "1.0":
        return apply("log_softmax", source, axis=node.attrs.get("axis", -1))
    if node.op == "rsqrt":
        return apply("reciprocal", apply("sqrt", source))
    if node.op == "softsign" or (node.op == "Activation" and node.attrs["act_type"] == "softsign"):
        return apply("elemwise_div", source, apply("_plus_scalar", apply("abs", source), scalar=1))
    return None


def _run_exporter(symbol: Any, constants: Arrays, input_shapes: list[tuple[int, ...]]) -> Any:
    """Return the ONNX graph that MXNet's exporter makes of a Symbol."""
    checker = onnx.checker.DEFAULT_CONTEXT  # The exporter checks its graph against this.
    usual_opsets = checker.opset_imports
    checker.opset_imports = {"": OPSET}
    try:
        return mx.onnx.mx2onnx._export_onnx.MXNetGraph().create_onnx_graph_proto(
            symbol,
            {name: mx.nd.array(array) for name, array in constants.items()},
            [(1, *shape) for shape in input_shapes],
            [onnx.TensorProto.FLOAT] * len(input_shapes),
            opset_version=OPSET,
            dynamic_input_shapes=[(None, *shape) for shape in input_shapes],
        )
    except Exception as error:  # It raises many types.
        raise InputError(f"MXNet cannot export this network: {error}") from None
    finally:
        checker.opset_imports = usual_opsets
