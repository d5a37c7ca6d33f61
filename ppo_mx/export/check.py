"""Running an exported file against its agent. MXNet's exporter gets some operators wrong, and reports success."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ppo_mx.algorithm.agent import Agent
from ppo_mx.arrays import MASKS, STATES, Arrays, take
from ppo_mx.envs.actions import Reals
from ppo_mx.envs.nesting import path_name
from ppo_mx.errors import InputError
from ppo_mx.export.model import box_of, mask_inputs, named_inputs

BATCH_SIZES, STEPS_WITH_MEMORY = (1, 5), 12


def model_inputs(agent: Agent, inputs: Arrays) -> Arrays:
    """An agent's inputs as the exported model takes them."""
    codec, feeds = agent.spaces.observations, {STATES: inputs[STATES]} if agent.has_memory else {}
    for name in codec.shapes:
        named = named_inputs(codec, name)
        ends = np.cumsum([sum(leaf.shape[0] for leaf in leaves) for leaves in named.values()])
        for (key, leaves), array in zip(named.items(), np.split(inputs[name], ends[:-1], axis=1), strict=True):
            if box := box_of(codec, leaves):
                array = array.reshape(-1, *(box.space.shape[axis] for axis in box.axes))
                array = array.transpose(0, *np.argsort(box.axes).astype(int) + 1)
            feeds[key] = np.ascontiguousarray(array)
    if MASKS in inputs:
        widths = mask_inputs(agent.spaces.actions)
        feeds |= zip(widths, np.split(inputs[MASKS], np.cumsum(list(widths.values()))[:-1], axis=1), strict=True)
    return feeds


def _expected(agent: Agent, inputs: Arrays, rng: np.random.Generator) -> Arrays:
    choice, distribution = agent.act(inputs, rng, greedy=True), agent.distribution
    spans = {"logits": (0, distribution.logit_count), **distribution.parameter_spans}
    expected = {name: choice["outputs"][:, begin:end] for name, (begin, end) in spans.items() if begin < end}
    codec = agent.spaces.actions
    for path, leaf in codec.leaves.items():
        if isinstance(leaf, Reals):  # A choice between near-equal logits may fall either way.
            expected[path_name(("actions", *path))] = leaf.decode(choice["squashed"][:, codec.columns[path]])
    if not agent.config.central_critic:
        expected["values"] = agent.values(inputs, np.zeros(len(choice["outputs"]))) * agent.reward_scale
    return expected | ({f"next_{STATES}": choice[STATES]} if agent.has_memory else {})


@contextmanager
def _naming_onnx_faults() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's have no common class.
        raise InputError(f"MXNet's exporter gave a file that does not run, so it is not kept: {error}") from None


def check_export(path: Path, agent: Agent) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options, rng, examples = onnxruntime.SessionOptions(), np.random.default_rng(0), agent.example_inputs(16)
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    with _naming_onnx_faults():
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    for size in BATCH_SIZES:
        states: Arrays = {}
        for _ in range(STEPS_WITH_MEMORY if agent.has_memory else 2):
            inputs = take(examples, rng.permutation(16)[:size]) | states
            if MASKS in inputs:
                inputs[MASKS] = rng.random(inputs[MASKS].shape) < 0.8
                inputs[MASKS][:, [begin for begin, _ in agent.distribution.spans]] = True
            expected = _expected(agent, inputs, rng)
            with _naming_onnx_faults():
                given = dict(zip(expected, session.run(list(expected), model_inputs(agent, inputs)), strict=True))
            for name, wanted in expected.items():
                tolerance = 1e-3 * np.abs(wanted[wanted > -1e8]).max(initial=0) + 1e-6
                if given[name].shape != wanted.shape or not np.allclose(given[name], wanted, 1e-3, tolerance):
                    raise InputError(
                        f"MXNet's exporter mistranslates this network: its {name} differ. No file is kept."
                    )
            states = {STATES: given[f"next_{STATES}"]} if agent.has_memory else {}
