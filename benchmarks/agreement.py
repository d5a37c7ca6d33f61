"""Update the same weights on the same Breakout rollout here and in Stable-Baselines3: python -m benchmarks.agreement"""

import json
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from benchmarks.measure import print_table
from benchmarks.speed import install_peer
from experiments.presets import find_recipe
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.collector import Collector
from ppo_mx.algorithm.learner import Learner
from ppo_mx.algorithm.ppo import plan_envs
from ppo_mx.algorithm.targets import make_batch
from ppo_mx.config.experiment import Recipe
from ppo_mx.config.schedules import value_at
from ppo_mx.envs.open import open_envs

# The two Adams add their epsilon on opposite sides of the bias correction, which has faded by this step.
ADAM_STEP = 100_000
SEED = 1


def flat_weights(agent: Agent, names: list[str]) -> np.ndarray:
    weights = agent.model.state()
    return np.concatenate([weights[name].ravel() for name in names])


def our_update(recipe: Recipe) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """What the peer needs to repeat the update, and what it should find."""
    config = recipe.config
    with closing(open_envs(recipe, plan_envs(config))) as envs:
        agent = Agent(config, envs.spaces)
        learner = Learner(agent.model, config)
        agent.model.initialize(SEED)
        collector = Collector(envs, config.horizon, None, config.num_envs)
        collector.start()
        rng = np.random.default_rng(SEED)
        rollout = collector.collect(lambda observations: agent.decide(observations, rng), 0)
    batch = make_batch(rollout, agent)
    layers = ("trunk.0", "trunk.1", "trunk.2", "trunk.3", "policy_head", "value_head")
    names = [f"network.{layer}.{kind}" for layer in layers for kind in ("weight", "bias")]
    unused = rollout.observations[-1, 0]  # Nothing follows an episode's end, so any picture will do there.
    inputs = {
        "weights": flat_weights(agent, names),
        "adam_step": ADAM_STEP,
        "order": np.random.default_rng(SEED).permutation(len(batch.advantages)),
        "successors": [rollout.final_observations.get((config.horizon - 1, env), unused) for env in envs.indices],
        **{name: getattr(rollout, name) for name in ("observations", "actions", "rewards", "ended")},
    }
    learner.adam.restore(learner.adam.state() | {"count": ADAM_STEP})
    scheduled = {
        name: value_at(getattr(config, name), 0, config.total_steps)
        for name in ("epsilon", "learning_rate", "clip_range")
    }
    learner.update(batch, scheduled, np.random.default_rng(SEED))
    change = flat_weights(agent, names) - inputs["weights"]
    return inputs, {"advantages": batch.advantages, "value_targets": batch.value_targets, "weight_change": change}


def main(peer_venv: Path = Path(".venv-peer")) -> None:
    """Print how far apart the two results are, as a share of the norm of the peer's."""
    python = install_peer(peer_venv)
    # One epoch: later on, rounding puts single samples on different sides of the clip.
    recipe = find_recipe("breakout-standard").replace(epochs=1)
    inputs, ours = our_update(recipe)
    with tempfile.TemporaryDirectory() as folder:
        asked, answered = Path(folder, "inputs.npz"), Path(folder, "results.npz")
        np.savez(asked, **inputs)
        script = Path(__file__).with_name("peer_update.py")
        subprocess.run([python, script, json.dumps(recipe.to_data()), asked, answered], check=True)
        theirs = dict(np.load(answered))
    print(f"The rollout has {inputs['ended'].sum()} lost lives and {inputs['rewards'].sum():.0f} rewards.\n")
    errors = {name: np.linalg.norm(ours[name] - theirs[name]) / np.linalg.norm(theirs[name]) for name in ours}
    print_table(["Result", "Relative difference"], [[name, f"{error:.1e}"] for name, error in errors.items()])


if __name__ == "__main__":
    tyro.cli(main)
