"""Writing an ONNX graph, an operator at a time."""

import itertools
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

OPSET, IR_VERSION = 13, 7  # the newest that MXNet's exporter writes


def _element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _described(name: str, dtype: Any, shape: tuple[int, ...]) -> Any:
    return helper.make_tensor_value_info(name, _element_type(dtype), ["batch", *shape])


class Builder:
    """A tensor is known by its name. Shapes are those after the batch."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._names = (f"ppo_mx/{number}" for number in itertools.count())

    def input(self, name: str, dtype: Any, shape: tuple[int, ...]) -> str:
        self._inputs.append(_described(name, dtype, shape))
        return name

    def output(self, name: str, tensor: str, dtype: Any, shape: tuple[int, ...]) -> None:
        self.cast(self.apply("Reshape", tensor, [-1, *shape]), dtype, name)
        self._outputs.append(_described(name, dtype, shape))

    def apply(self, operator: str, *inputs: Any, name: str | None = None, **attributes: Any) -> str:
        """Inputs are tensors, or constants."""
        sources = [source if isinstance(source, str) else self._constant(source) for source in inputs]
        name = name or next(self._names)
        self.nodes.append(helper.make_node(operator, sources, [name], **attributes))
        return name

    def cast(self, tensor: str, dtype: Any, name: str | None = None) -> str:
        return self.apply("Cast", tensor, name=name, to=_element_type(dtype))

    def clip(self, tensor: str, limit: float) -> str:
        return self.apply("Clip", tensor, np.float32(-limit), np.float32(limit))

    def columns(self, tensor: str, begin: int, end: int) -> str:
        return self.apply("Slice", tensor, [begin], [end], [1])

    def _constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), next(self._names)))
        return self.constants[-1].name

    def model(self) -> Any:
        graph = helper.make_graph(self.nodes, "ppo_mx_policy", self._inputs, self._outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
