"""The steps before and after the network. docs/commands.md describes the model's inputs and outputs."""

import json

import numpy as np
import onnx
from gymnasium import spaces

from ppo_mx.algorithm import baseline
from ppo_mx.algorithm.action_distribution import ILLEGAL_LOGIT
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.normalization import ImageNormalizer
from ppo_mx.algorithm.sampler import DETERMINISTIC
from ppo_mx.arrays import MASKS, STATES
from ppo_mx.envs.actions import ActionCodec, Choices, Reals
from ppo_mx.envs.nesting import has_dict, is_nested, path_name
from ppo_mx.envs.observations import Leaf, ObservationCodec
from ppo_mx.errors import InputError
from ppo_mx.export.builder import Builder
from ppo_mx.export.network import add_network


def named_inputs(codec: ObservationCodec, name: str) -> dict[str, list[Leaf]]:
    """The model's inputs behind one of the network's. A Dict's parts go by name, since their order means nothing."""
    if codec.in_parts or not has_dict(codec.space):
        return {name: codec.parts[name]}
    return {path_name((name, *leaf.path)): [leaf] for leaf in codec.parts[name]}


def box_of(codec: ObservationCodec, leaves: list[Leaf]) -> Leaf | None:
    """The Box that an input is, in the env's own shape. Any other input comes flattened."""
    is_one_leaf = codec.in_parts or has_dict(codec.space) or not is_nested(codec.space)
    return leaves[0] if is_one_leaf and isinstance(leaves[0].space, spaces.Box) else None


def mask_inputs(codec: ActionCodec) -> dict[str, int]:
    """Their names and widths."""
    widths = {
        path_name((MASKS, *path)): sum(leaf.sizes) for path, leaf in codec.leaves.items() if isinstance(leaf, Choices)
    }
    return widths if has_dict(codec.space) and len(widths) > 1 else {MASKS: sum(codec.sizes)}


def to_onnx(agent: Agent) -> onnx.ModelProto:
    sampler = agent.distribution.sampler
    if agent.model.graph() is None or (sampler and sampler.model.graph() is None):
        raise InputError("This network runs only as Python, so it cannot be exported.")
    builder, codec = Builder(), agent.spaces.observations
    inputs = {name: _add_observation(builder, agent, name) for name in codec.shapes}
    if agent.has_memory:
        inputs[STATES] = builder.input(STATES, np.float32, agent.model.input_shapes[STATES])
    names = ["outputs"] + ["values"] * (not agent.config.central_critic) + [STATES] * agent.has_memory
    results = add_network(builder, agent.model, inputs, names)
    _add_actions(builder, agent, results["outputs"])
    values = results.get("values")
    if agent.baseline:
        values = _add_baseline(builder, agent.baseline, builder.apply("Concat", *map(inputs.get, codec.shapes), axis=1))
    if values:
        builder.output("values", builder.apply("Mul", values, np.float32(agent.reward_scale)), np.float32, ())
    if agent.has_memory:
        builder.output(f"next_{STATES}", results[STATES], np.float32, agent.model.input_shapes[STATES])
    model = builder.model()
    if preprocessing := agent.config._preprocessing():
        onnx.helper.set_model_props(model, {"preprocessing": json.dumps(preprocessing)})
    return model


def _add_observation(builder: Builder, agent: Agent, name: str) -> str:
    codec, normalizer = agent.spaces.observations, agent.normalizers.get(name)
    tensors = []
    for key, leaves in named_inputs(codec, name).items():
        box, shape = box_of(codec, leaves), (sum(leaf.shape[0] for leaf in leaves), *leaves[0].shape[1:])
        tensor = builder.cast(builder.input(key, codec.dtypes[name], box.space.shape if box else shape), np.float32)
        if box and box.axes != tuple(sorted(box.axes)):
            tensor = builder.apply("Transpose", tensor, perm=[0, *(axis + 1 for axis in box.axes)])
        tensors.append(builder.apply("Reshape", tensor, [0, *shape]))
    tensor = builder.apply("Concat", *tensors, axis=1)
    if isinstance(normalizer, ImageNormalizer) and codec.dtypes[name] == np.uint8:
        levels = builder.apply("Mul", builder.apply("Sub", tensor, normalizer.offset), normalizer.gain)
        return builder.apply("Round", builder.apply("Clip", levels, np.float32(-128), np.float32(127)))
    if normalizer:
        centred = builder.apply("Sub", builder.cast(tensor, np.float64), normalizer.mean)
        return builder.clip(
            builder.cast(builder.apply("Div", centred, normalizer.deviation), np.float32), normalizer.limit
        )
    return tensor


def _add_baseline(builder: Builder, fitted: baseline.FittedBaseline, inputs: str) -> str:
    """At time 0, as `Policy.value` answers."""
    clipped = builder.cast(builder.clip(inputs, baseline.FEATURE_LIMIT), np.float64)
    features = builder.apply("Concat", clipped, builder.apply("Mul", clipped, clipped), axis=1)
    weighted = builder.apply("MatMul", features, fitted.coefficients[:-4, None])
    return builder.cast(builder.apply("Add", weighted, fitted.coefficients[-1]), np.float32)


def _add_actions(builder: Builder, agent: Agent, outputs: str) -> None:
    codec, distribution = agent.spaces.actions, agent.distribution
    count, tables = distribution.logit_count, {}
    samples = []
    if count:
        logits = builder.columns(outputs, 0, count)
        if agent.config.action_masks:
            masks = [builder.input(name, bool, (width,)) for name, width in mask_inputs(codec).items()]
            logits = builder.apply("Where", builder.apply("Concat", *masks, axis=1), logits, np.float32(ILLEGAL_LOGIT))
        choices = (builder.apply("ArgMax", builder.columns(logits, *span), axis=1) for span in distribution.spans)
        samples += [builder.cast(choice, np.float32) for choice in choices]
        tables["logits"] = logits, count
    if sampler := distribution.sampler:
        parameters = {name: builder.columns(outputs, *span) for name, span in distribution.parameter_spans.items()}
        tables |= {name: (tensor, codec.real_count) for name, tensor in parameters.items()}
        samples += add_network(builder, sampler.model, parameters, DETERMINISTIC[1:], "distribution").values()
    best = builder.apply("Concat", *samples, axis=1)
    for path, leaf in codec.leaves.items():
        part = _decoded(builder, leaf, builder.columns(best, codec.columns[path].start, codec.columns[path].stop))
        builder.output(path_name(("actions", *path)), part, leaf.space.dtype, leaf.space.shape or ())
    for name, (tensor, width) in tables.items():
        builder.output(name, tensor, np.float32, (width,))


def _decoded(builder: Builder, leaf: Choices | Reals, samples: str) -> str:
    if isinstance(leaf, Choices):
        return builder.apply("Add", builder.cast(samples, np.int64), leaf.starts)
    unit = builder.cast(samples, np.float64)
    actions = builder.apply("Add", builder.apply("Mul", unit, leaf.radius.ravel()), leaf.centre.ravel())
    for operator, bound in (("Max", leaf.space.low), ("Min", leaf.space.high)):
        actions = builder.apply(operator, actions, bound.astype(np.float64).ravel())
    return actions
