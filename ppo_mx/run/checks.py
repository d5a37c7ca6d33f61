"""Trying out the network, the hook, the loss and the optimiser on made-up samples, before a run begins."""

import numpy as np

from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.hook import RolloutHook
from ppo_mx.algorithm.loss_data import bind_loss
from ppo_mx.algorithm.rollout import Rollout
from ppo_mx.algorithm.targets import make_batch
from ppo_mx.arrays import Arrays, take
from ppo_mx.backend.eager import to_tensors
from ppo_mx.backend.engine import mx, reason
from ppo_mx.backend.graph import Graph
from ppo_mx.backend.optimizers import Optimizer
from ppo_mx.config.kinds import OPTIMIZERS
from ppo_mx.config.rules import env_count
from ppo_mx.config.schedules import scheduled_values
from ppo_mx.errors import InputError
from ppo_mx.messages import say
from ppo_mx.parallel.ranks import ALONE
from ppo_mx.run_folder import archive

SAMPLES, SOME = 7, np.array([5, 1, 2])
REHEARSED_SAMPLES = 4096


def example_inputs(agent: Agent, count: int) -> Arrays:
    codec = agent.spaces.observations
    return agent.blank_inputs(count) | take(codec.encode(codec.examples(min(count, 16))), np.arange(count) % 16)


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    size = np.abs(first[np.isfinite(first)]).max(initial=0)
    return first.shape == second.shape and np.allclose(first, second, 1e-3, 1e-4 * size, equal_nan=True)


def _output_shapes(agent: Agent) -> dict[str, tuple[int, ...]]:
    model = agent.model
    if model.symbol is None:
        outputs = agent.backend.outputs(agent.normalize(example_inputs(agent, SAMPLES)), model.output_names)
        return {name: output.shape for name, output in outputs.items()}
    graph = Graph(model.symbol)
    try:
        shapes = graph.shapes(model.shapes(SAMPLES))
    except mx.MXNetError as error:
        raise InputError(f"The network cannot take a batch of {SAMPLES}: {reason(error)}") from None
    return {name: shapes[edge] for name, edge in zip(model.output_names, graph.outputs, strict=True)}


def check_network(agent: Agent) -> None:
    """PPO's ratio begins at 1 only if a sample gets the same outputs each time, and in any batch."""
    model, distribution = agent.model, agent.distribution
    shapes = _output_shapes(agent)
    if (shapes["outputs"], shapes["values"]) != ((SAMPLES, distribution.width), (SAMPLES,)):
        given = (*shapes["outputs"][:-1], shapes["outputs"][-1] - distribution.real_count)
        raise InputError(
            f"The network must return outputs of shape (B, {distribution.network_outputs}) and values of shape (B,) "
            f"or (B, 1). For B = {SAMPLES} it returned {given} and {shapes['values'][0]} values."
        )
    for name in (name for name, shape in shapes.items() if shape[0] != SAMPLES):
        raise InputError(f"The network's extra output {name} must have a row for each sample, but is {shapes[name]}.")
    if agent.config.network_factory is None:
        return

    # A weight that begins at 0 would hide the layers behind it.
    weights, rng = model.state(), np.random.default_rng(0)
    model.restore({name: array if array.any() else rng.normal(0, 0.1, array.shape) for name, array in weights.items()})
    inputs, names = agent.normalize(example_inputs(agent, SAMPLES)), ["outputs", "values"]
    first, again, some = (agent.backend.outputs(batch, names) for batch in (inputs, inputs, take(inputs, SOME)))
    model.restore(weights)
    if not all(np.array_equal(first[name], again[name], equal_nan=True) for name in names):
        raise InputError(
            "The network gives other outputs each time, as with Dropout or noise. That breaks PPO's ratio."
        )
    if not all(_agree(first[name][SOME], some[name]) for name in names):
        raise InputError("The network's outputs for a sample depend on the rest of its batch. That breaks PPO's ratio.")
    logits = first["outputs"][:, : distribution.logit_count]
    if (
        logits.shape[1] > 1
        and logits.min() >= 0
        and np.isclose(logits.sum(axis=1)[:, None], [1, len(distribution.sizes)]).all(axis=0).any()
    ):
        say("Warning: the network's outputs sum to 1, like probabilities. Logits are wanted, so leave out the softmax.")


def _example_rollout(agent: Agent) -> Rollout:
    """A hook may count on the rollout's true shape."""
    config, rng = agent.config, np.random.default_rng(0)
    envs = env_count(config) if config.rollout_hook else 1
    length = min(config.horizon, max(REHEARSED_SAMPLES // envs, 1)) if config.rollout_hook else SAMPLES
    inputs = example_inputs(agent, length * envs)
    choices = agent.act(inputs, rng)
    times = np.arange(length).repeat(envs).reshape(length, envs)

    def table(array: np.ndarray) -> np.ndarray:
        return array.reshape(length, envs, *array.shape[1:])

    return Rollout(
        {name: table(array) for name, array in inputs.items()},
        actions=table(choices["actions"]),
        outputs=table(choices["outputs"]),
        values=table(choices["values"]),
        rewards=rng.random(times.shape),
        terminated=times == length - 1,
        ended=times == length - 1,
        times=times,
        valid=times >= 0,
        successors={},
        episodes=[],
    )


def rehearse(agent: Agent) -> bool:
    """The user's code runs on NDArrays, so a fault shows their own line. Return whether it may draw with MXNet."""
    config = agent.config
    has_own_optimizer = config.optimizer not in OPTIMIZERS
    if has_own_optimizer:
        weights, optimizer = agent.model.state(), Optimizer(agent.model, config)
        optimizer.step(1e-9, 1.0)
        archive.to_bytes({"optimizer": optimizer.state()})
        agent.model.restore(weights)
    if not (config.loss_function or config.rollout_hook):
        return has_own_optimizer
    rollout, hook = _example_rollout(agent), RolloutHook(agent, ALONE)
    hook.apply(rollout, 0)
    archive.to_bytes({"hook": hook.state()})
    return _check_loss(agent, make_batch(rollout, agent, scheduled_values(config, 0))) or has_own_optimizer


def _check_loss(agent: Agent, batch: Arrays) -> bool:
    rng, loss = np.random.default_rng(0), bind_loss(agent)
    batch = take(batch, np.arange(SAMPLES) % len(batch["actions"]))
    outputs = agent.backend.outputs({name: batch[name] for name in agent.model.input_shapes}, agent.model.output_names)
    outputs |= {name: outputs[name] + rng.normal(0, 0.1, outputs[name].shape) for name in ("outputs", "values")}

    def terms_of(rows: np.ndarray) -> Arrays:
        terms = loss(mx.nd, to_tensors(take(outputs, rows), len(rows)), to_tensors(take(batch, rows), len(rows)))
        for name in (name for name, term in terms.items() if term.shape != (len(rows),)):
            raise InputError(
                f"The loss's term {name!r} must have the shape (B,), one number for each sample. "
                f"For B = {len(rows)} it has {terms[name].shape}. ppo_mx takes the mean itself."
            )
        return {name: term.asnumpy() for name, term in terms.items()}

    mx.random.seed(0)
    first, again, some = (terms_of(rows) for rows in (np.arange(SAMPLES), np.arange(SAMPLES), SOME))
    random = [name for name in first if not np.array_equal(first[name], again[name], equal_nan=True)]
    for name in (name for name in reversed(first) if name not in random and not _agree(first[name][SOME], some[name])):
        raise InputError(
            f"The loss's term {name!r} mixes the samples of a batch, as F.mean does. Minibatches run in pieces, "
            "so each sample's term must be its own. A rollout_hook can compute statistics and add them as fields."
        )
    return bool(random)
