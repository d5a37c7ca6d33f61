"""Running an exported file against its agent. MXNet's exporter gets some operators wrong, and reports success."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ppo_mx.algorithm.agent import Agent
from ppo_mx.arrays import MASKS, STATES, Arrays, take
from ppo_mx.envs.actions import Reals
from ppo_mx.envs.nesting import path_name
from ppo_mx.errors import InputError
from ppo_mx.export.model import NEXT_STATES, box_of, mask_inputs, named_inputs

EXAMPLES = 16
BATCH_SIZES = (1, 5)
STEPS_WITHOUT_MEMORY = 2
STEPS_WITH_MEMORY = 12


def check_export(path: Path, agent: Agent) -> None:
    """Raise an InputError unless the file and the agent agree on made-up inputs, over several steps."""
    session = _open_session(path)
    rng = np.random.default_rng(0)
    examples = agent.example_inputs(EXAMPLES)
    steps = STEPS_WITH_MEMORY if agent.has_memory else STEPS_WITHOUT_MEMORY
    for size in BATCH_SIZES:
        states: Arrays = {}
        for _ in range(steps):
            inputs = take(examples, rng.permutation(EXAMPLES)[:size]) | states
            if MASKS in inputs:
                inputs[MASKS] = rng.random(inputs[MASKS].shape) < 0.8
                for begin, _ in agent.distribution.spans:  # Each choice needs a legal action.
                    inputs[MASKS][:, begin] = True
            expected = _expected_outputs(agent, inputs, rng)
            with _explaining_onnx_errors():
                results = session.run(list(expected), model_inputs(agent, inputs))
            found = dict(zip(expected, results, strict=True))
            for name in expected:
                _compare(name, found[name], expected[name])
            if agent.has_memory:
                states = {STATES: found[NEXT_STATES]}


def _open_session(path: Path) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # only fatal errors
    options.intra_op_num_threads = 1
    with _explaining_onnx_errors():
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


@contextmanager
def _explaining_onnx_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's have no common class.
        raise InputError(f"MXNet's exporter gave a file that does not run, so it is not kept: {error}") from None


def _compare(name: str, found: np.ndarray, expected: np.ndarray) -> None:
    unmasked = expected[expected > -1e8]  # The logit of an illegal action would swamp the tolerance.
    tolerance = 1e-3 * np.abs(unmasked).max(initial=0) + 1e-6
    if found.shape != expected.shape or not np.allclose(found, expected, rtol=1e-3, atol=tolerance):
        raise InputError(f"MXNet's exporter converts this network incorrectly: its {name} differ. No file is kept.")


def model_inputs(agent: Agent, inputs: Arrays) -> Arrays:
    """Return an agent's inputs as the exported model takes them."""
    codec = agent.spaces.observations
    feeds = {}
    for name in codec.shapes:
        begin = 0
        for input_name, leaves in named_inputs(codec, name).items():
            end = begin + sum(leaf.shape[0] for leaf in leaves)
            array = inputs[name][:, begin:end]
            box = box_of(codec, leaves)
            if box:  # Undo the codec's change of layout.
                transposed_shape = [box.space.shape[axis] for axis in box.axes]
                env_axes = np.argsort(box.axes).astype(int) + 1
                array = array.reshape(-1, *transposed_shape).transpose(0, *env_axes)
            feeds[input_name] = np.ascontiguousarray(array)
            begin = end
    if agent.has_memory:
        feeds[STATES] = inputs[STATES]
    if MASKS in inputs:
        begin = 0
        for input_name, width in mask_inputs(agent.spaces.actions).items():
            feeds[input_name] = inputs[MASKS][:, begin : begin + width]
            begin += width
    return feeds


def _expected_outputs(agent: Agent, inputs: Arrays, rng: np.random.Generator) -> Arrays:
    """Return the agent's own results, under the names of the model's outputs."""
    result = agent.act(inputs, rng, greedy=True)
    distribution = agent.distribution
    codec = agent.spaces.actions
    expected = {}
    if distribution.logit_count:
        expected["logits"] = result["outputs"][:, : distribution.logit_count]
    for name, (begin, end) in distribution.parameter_spans.items():
        expected[name] = result["outputs"][:, begin:end]
    for path, leaf in codec.leaves.items():
        if isinstance(leaf, Reals):  # Choices are left out, since near-equal logits may fall either way.
            expected[path_name(("actions", *path))] = leaf.decode(result["squashed"][:, codec.columns[path]])
    if not agent.config.central_critic:
        times = np.zeros(len(result["outputs"]))
        expected["values"] = agent.values(inputs, times) * agent.reward_scale
    if agent.has_memory:
        expected[NEXT_STATES] = result[STATES]
    return expected
