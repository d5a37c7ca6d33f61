"""An agent as an ONNX model: MXNet's export of the network, with our steps before and after it."""

import itertools
from typing import Any

import numpy as np
import onnx
from gymnasium import spaces
from onnx import helper, numpy_helper

from ppo_mx.algorithm import baseline
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.normalization import OBSERVATION_LIMIT
from ppo_mx.backend.engine import mx
from ppo_mx.backend.model import Model
from ppo_mx.envs.actions import ContinuousActions, DiscreteActions
from ppo_mx.errors import InputError

OPSET, IR_VERSION = 13, 7  # the newest that MXNet's exporter writes
Outputs = dict[str, tuple[str, Any, tuple[int, ...]]]
"""By public name: the tensor, its dtype, and its shape after the batch."""


def _element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._names = (f"ppo_mx/{number}" for number in itertools.count())

    def apply(self, operator: str, *inputs: Any, name: str | None = None, **attributes: Any) -> str:
        """Inputs are tensors' names, or constants."""
        sources = [source if isinstance(source, str) else self._constant(source) for source in inputs]
        name = name or next(self._names)
        self.nodes.append(helper.make_node(operator, sources, [name], **attributes))
        return name

    def cast(self, tensor: str, dtype: Any, name: str | None = None) -> str:
        return self.apply("Cast", tensor, name=name, to=_element_type(dtype))

    def columns(self, tensor: str, begin: int, end: int) -> str:
        return self.apply("Slice", tensor, [begin], [end], [1])

    def _constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), next(self._names)))
        return self.constants[-1].name


def to_onnx(agent: Agent) -> onnx.ModelProto:
    """docs/commands.md describes its input and outputs."""
    builder, codec, actions = _Builder(), agent.spaces.observations, agent.spaces.actions
    inputs = builder.cast("observations", np.float32)
    if codec.channels_last:
        inputs = builder.apply("Transpose", inputs, perm=[0, 3, 1, 2])
    inputs = builder.apply("Reshape", inputs, [0, *codec.shape])
    if agent.normalizer:
        centred = builder.apply("Sub", builder.cast(inputs, np.float64), agent.normalizer.mean)
        scaled = builder.cast(builder.apply("Div", centred, agent.normalizer.deviation), np.float32)
        inputs = builder.apply("Clip", scaled, np.float32(-OBSERVATION_LIMIT), np.float32(OBSERVATION_LIMIT))

    outputs, values = _add_network(builder, agent.model, inputs)
    if agent.baseline:
        values = _add_baseline(builder, agent.baseline, inputs)
    if isinstance(actions, DiscreteActions):
        results = _add_discrete_actions(builder, actions, agent.model.distribution.spans, outputs)
    else:
        results = _add_continuous_actions(builder, actions, outputs)
    results["values"] = (builder.apply("Mul", values, np.float32(agent.reward_scale)), np.float32, ())

    def described(name: str, dtype: Any, shape: tuple[int, ...]) -> Any:
        return helper.make_tensor_value_info(name, _element_type(dtype), ["batch", *shape])

    for name, (tensor, dtype, shape) in results.items():
        builder.cast(builder.apply("Reshape", tensor, [-1, *shape]), dtype, name)
    raw_shape = codec.space.shape if isinstance(codec.space, spaces.Box) else codec.shape
    graph = helper.make_graph(
        builder.nodes,
        "ppo_mx_policy",
        [described("observations", codec.dtype, raw_shape)],
        [described(name, dtype, shape) for name, (_, dtype, shape) in results.items()],
        builder.constants,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    onnx.checker.check_model(model)
    return model


def _add_network(builder: _Builder, model: Model, inputs: str) -> tuple[str, str]:
    # One output, as the exporter does not keep the order of several.
    table = mx.sym.concat(model.symbol[0], model.symbol[1].reshape((-1, 1)), dim=1, name="table")
    weights = {name: mx.nd.array(array) for name, array in model.state().items()}
    checker = onnx.checker.DEFAULT_CONTEXT
    newest, checker.opset_imports = checker.opset_imports, {"": OPSET}  # The exporter checks against this.
    try:
        graph = mx.onnx.mx2onnx._export_onnx.MXNetGraph().create_onnx_graph_proto(
            table,
            weights,
            [(1, *model.observation_shape)],
            [onnx.TensorProto.FLOAT],
            opset_version=OPSET,
            dynamic_input_shapes=[(None, *model.observation_shape)],
        )
    except (AttributeError, NotImplementedError, onnx.checker.ValidationError) as error:
        raise InputError(f"MXNet cannot export this network: {error}") from None
    finally:
        checker.opset_imports = newest
    graph = onnx.compose.add_prefix_graph(graph, "network/")
    builder.apply("Identity", inputs, name="network/observations")
    builder.nodes.extend(graph.node)
    builder.constants.extend(graph.initializer)
    return builder.columns("network/table", 0, -1), builder.columns("network/table", -1, np.iinfo(np.int64).max)


def _add_baseline(builder: _Builder, fitted: baseline.FittedBaseline, inputs: str) -> str:
    """At time 0, as `Policy.value` answers."""
    limit = np.float32(baseline.FEATURE_LIMIT)
    clipped = builder.cast(builder.apply("Clip", inputs, -limit, limit), np.float64)
    features = builder.apply("Concat", clipped, builder.apply("Mul", clipped, clipped), axis=1)
    weighted = builder.apply("MatMul", features, fitted.coefficients[:-4, None])
    return builder.cast(builder.apply("Add", weighted, fitted.coefficients[-1]), np.float32)


def _add_discrete_actions(
    builder: _Builder, codec: DiscreteActions, spans: list[tuple[int, int]], logits: str
) -> Outputs:
    choices = [builder.apply("ArgMax", builder.columns(logits, *span), axis=1) for span in spans]
    actions = builder.apply("Add", builder.apply("Concat", *choices, axis=1), codec.starts.astype(np.int64))
    return {
        "actions": (actions, codec.space.dtype, codec.space.shape or ()),
        "logits": (logits, np.float32, (sum(codec.sizes),)),
    }


def _add_continuous_actions(builder: _Builder, codec: ContinuousActions, outputs: str) -> Outputs:
    means, log_stds = (builder.columns(outputs, start, start + codec.size) for start in (0, codec.size))
    unit = builder.cast(builder.apply("Tanh", means) if codec.bounding == "tanh" else means, np.float64)
    actions = builder.apply("Add", builder.apply("Mul", unit, codec.radius.ravel()), codec.centre.ravel())
    for operator, bound in (("Max", codec.space.low), ("Min", codec.space.high)):
        actions = builder.apply(operator, actions, bound.astype(np.float64).ravel())
    return {
        "actions": (actions, codec.space.dtype, codec.space.shape),
        "means": (means, np.float32, (codec.size,)),
        "log_stds": (log_stds, np.float32, (codec.size,)),
    }
