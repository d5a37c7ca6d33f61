"""An agent as an ONNX model: its network, with the steps that NumPy takes before and after it.

docs/commands.md describes the model's inputs and outputs.
"""

import json

import numpy as np
import onnx
from gymnasium import spaces

from ppo_mx.algorithm.action_distribution import DETERMINISTIC, ILLEGAL_LOGIT
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.normalization import FEATURE_LIMIT, FittedBaseline, ImageNormalizer
from ppo_mx.arrays import MASKS, STATES
from ppo_mx.config import Config, references
from ppo_mx.envs.actions import ActionCodec, Choices, Reals
from ppo_mx.envs.nesting import has_dict, is_nested, path_name
from ppo_mx.envs.observations import Leaf, ObservationCodec
from ppo_mx.errors import InputError
from ppo_mx.export.network import Builder, add_network

NEXT_STATES = "next_states"


def to_onnx(agent: Agent) -> onnx.ModelProto:
    """Return a model from the env's observations to deterministic actions, values and the policy's parameters."""
    sampler = agent.distribution.sampler
    if agent.model.graph() is None or (sampler and sampler.model.graph() is None):
        raise InputError("This network runs only as Python, so it cannot be exported.")
    builder = Builder()
    observations = {}
    for name in agent.spaces.observations.shapes:
        tensor = _add_observation(builder, agent.spaces.observations, name)
        observations[name] = _add_normalizer(builder, agent, name, tensor)

    inputs = dict(observations)
    output_names = ["outputs"]
    if not agent.config.central_critic:
        output_names.append("values")
    if agent.has_memory:
        inputs[STATES] = builder.input(STATES, np.float32, agent.model.input_shapes[STATES])
        output_names.append(STATES)
    results = add_network(builder, agent.model, inputs, output_names)

    _add_actions(builder, agent, results["outputs"])
    if agent.baseline:
        results["values"] = _add_baseline(builder, agent.baseline, list(observations.values()))
    if "values" in results:
        values = builder.apply("Mul", results["values"], np.float32(agent.reward_scale))
        builder.output("values", values, np.float32, ())
    if agent.has_memory:
        builder.output(NEXT_STATES, results[STATES], np.float32, agent.model.input_shapes[STATES])

    model = builder.model()
    onnx.helper.set_model_props(model, _metadata(agent.config))
    return model


def _metadata(config: Config) -> dict[str, str]:
    """Return what lies between the env and the model: the suite's preprocessing, and the user's own code."""
    metadata = {}
    preprocessing = config._suite.preprocessing()
    if preprocessing:
        metadata["preprocessing"] = json.dumps(preprocessing)
    if config.env_factory != type(config).env_factory:
        metadata["env_factory"] = references.display_name(config.env_factory)
    if config.env_wrappers:
        metadata["env_wrappers"] = json.dumps([references.display_name(wrapper) for wrapper in config.env_wrappers])
    return metadata


def named_inputs(codec: ObservationCodec, name: str) -> dict[str, list[Leaf]]:
    """Return the model's inputs that make up one of the network's. A Dict's parts go by name, and not by order."""
    if codec.in_parts or not has_dict(codec.space):
        return {name: codec.parts[name]}
    return {path_name((name, *leaf.path)): [leaf] for leaf in codec.parts[name]}


def box_of(codec: ObservationCodec, leaves: list[Leaf]) -> Leaf | None:
    """Return the Box that an input is, which comes in the env's own shape. Any other input comes flattened."""
    is_one_leaf = codec.in_parts or has_dict(codec.space) or not is_nested(codec.space)
    if is_one_leaf and isinstance(leaves[0].space, spaces.Box):
        return leaves[0]
    return None


def mask_inputs(codec: ActionCodec) -> dict[str, int]:
    """Return the names and widths of the model's inputs for action masks."""
    widths = {}
    for path, leaf in codec.leaves.items():
        if isinstance(leaf, Choices):
            widths[path_name((MASKS, *path))] = sum(leaf.sizes)
    if has_dict(codec.space) and len(widths) > 1:
        return widths
    return {MASKS: sum(codec.sizes)}


def _add_observation(builder: Builder, codec: ObservationCodec, name: str) -> str:
    """Declare the inputs behind one of the network's, and return them as one float32 tensor in its layout."""
    tensors = []
    for input_name, leaves in named_inputs(codec, name).items():
        width = sum(leaf.shape[0] for leaf in leaves)
        shape = (width, *leaves[0].shape[1:])
        box = box_of(codec, leaves)
        input_shape = box.space.shape if box else shape
        tensor = builder.cast(builder.input(input_name, codec.dtypes[name], input_shape), np.float32)
        if box and box.axes != tuple(sorted(box.axes)):
            axes_after_batch = [axis + 1 for axis in box.axes]
            tensor = builder.apply("Transpose", tensor, perm=[0, *axes_after_batch])
        tensors.append(builder.apply("Reshape", tensor, [0, *shape]))
    return builder.apply("Concat", *tensors, axis=1)


def _add_normalizer(builder: Builder, agent: Agent, name: str, tensor: str) -> str:
    """Return an observation as the agent's normaliser gives it, with the same rounding."""
    normalizer = agent.normalizers.get(name)
    if normalizer is None:
        return tensor
    if isinstance(normalizer, ImageNormalizer) and agent.spaces.observations.dtypes[name] == np.uint8:
        centered = builder.apply("Sub", tensor, normalizer.offset)
        levels = builder.apply("Mul", centered, normalizer.gain)
        within_int8 = builder.apply("Clip", levels, np.float32(-128), np.float32(127))
        return builder.apply("Round", within_int8)
    centered = builder.apply("Sub", builder.cast(tensor, np.float64), normalizer.mean)
    standardized = builder.apply("Div", centered, normalizer.deviation)
    return builder.clip(builder.cast(standardized, np.float32), normalizer.limit)


def _add_baseline(builder: Builder, fitted: FittedBaseline, observations: list[str]) -> str:
    """Return the fitted baseline's values at time 0, as `Policy.value` does."""
    vectors = builder.apply("Concat", *observations, axis=1)
    clipped = builder.cast(builder.clip(vectors, FEATURE_LIMIT), np.float64)
    squares = builder.apply("Mul", clipped, clipped)
    features = builder.apply("Concat", clipped, squares, axis=1)
    # The last four coefficients are for three powers of the time, and for the constant.
    weighted = builder.apply("MatMul", features, fitted.coefficients[:-4, None])
    return builder.cast(builder.apply("Add", weighted, fitted.coefficients[-1]), np.float32)


def _add_actions(builder: Builder, agent: Agent, outputs: str) -> None:
    """Output the deterministic actions, and then the logits and the continuous distribution's parameters."""
    codec = agent.spaces.actions
    distribution = agent.distribution
    columns = []
    if distribution.logit_count:
        logits = _add_logits(builder, agent, outputs)
        for begin, end in distribution.spans:
            choice = builder.apply("ArgMax", builder.columns(logits, begin, end), axis=1)
            columns.append(builder.cast(choice, np.float32))
    parameters = {name: builder.columns(outputs, *span) for name, span in distribution.parameter_spans.items()}
    if distribution.sampler:
        _, name = DETERMINISTIC
        results = add_network(builder, distribution.sampler.model, parameters, [name], "distribution")
        columns.append(results[name])

    actions = builder.apply("Concat", *columns, axis=1)
    for path, leaf in codec.leaves.items():
        encoded = builder.columns(actions, codec.columns[path].start, codec.columns[path].stop)
        decoded = _add_decoding(builder, leaf, encoded)
        builder.output(path_name(("actions", *path)), decoded, leaf.space.dtype, leaf.space.shape or ())
    if distribution.logit_count:
        builder.output("logits", logits, np.float32, (distribution.logit_count,))
    for name, tensor in parameters.items():
        builder.output(name, tensor, np.float32, (codec.real_count,))


def _add_logits(builder: Builder, agent: Agent, outputs: str) -> str:
    """Return the logits. With action masks, declare those as inputs and apply them."""
    logits = builder.columns(outputs, 0, agent.distribution.logit_count)
    if not agent.config.action_masks:
        return logits
    masks = [builder.input(name, bool, (width,)) for name, width in mask_inputs(agent.spaces.actions).items()]
    is_legal = builder.apply("Concat", *masks, axis=1)
    return builder.apply("Where", is_legal, logits, np.float32(ILLEGAL_LOGIT))


def _add_decoding(builder: Builder, leaf: Choices | Reals, encoded: str) -> str:
    """Return one part of an action as the env takes it, as `leaf.decode` does."""
    if isinstance(leaf, Choices):
        return builder.apply("Add", builder.cast(encoded, np.int64), leaf.starts)
    scaled = builder.apply("Mul", builder.cast(encoded, np.float64), leaf.radius.ravel())
    actions = builder.apply("Add", scaled, leaf.centre.ravel())
    actions = builder.apply("Max", actions, leaf.space.low.astype(np.float64).ravel())
    return builder.apply("Min", actions, leaf.space.high.astype(np.float64).ravel())
