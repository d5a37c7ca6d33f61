"""Update the same weights on the same Breakout rollout here and in Stable-Baselines3: python -m benchmarks.agreement"""

import json
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from benchmarks.measure import preset_config, print_table
from benchmarks.peers import install_peer
from ppo_mx import ppo_loss
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.collector import plan_envs
from ppo_mx.algorithm.learner import MAIN_OPTIMIZER
from ppo_mx.algorithm.ppo import PPO
from ppo_mx.algorithm.rollout import with_values
from ppo_mx.config.experiment import Experiment
from ppo_mx.envs.open import open_envs

# The two Adams add their epsilon on opposite sides of the bias correction, which has faded by this step.
ADAM_STEP = 100_000
SEED = 1


def flat_weights(agent: Agent, names: list[str]) -> np.ndarray:
    weights = agent.model.state()
    return np.concatenate([weights[name].ravel() for name in names])


def our_update(experiment: Experiment, adam_step: int) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return what the peer needs to repeat the update, and what it should find."""
    config = experiment.config
    with closing(open_envs(experiment, plan_envs(config))) as envs:
        agent = Agent(config, envs.spaces)
        agent.model.initialize(SEED)
        ppo = PPO(agent, envs, agent.runtime)
        ppo.start()
        rollout = ppo.collector.collect(np.random.default_rng(SEED), 0.0, 0)
    batch = ppo.make_batch(with_values(rollout, agent.values))
    layers = ("trunk.0", "trunk.1", "trunk.2", "trunk.3", "policy_head", "value_head")
    names = []
    for layer in layers:
        names += [f"network.{layer}.weight", f"network.{layer}.bias"]
    inputs = {
        "weights": flat_weights(agent, names),
        "adam_step": adam_step,
        "order": np.random.default_rng(SEED).permutation(rollout.valid.size),
        "successors": rollout.next_observations[-1],
        **{name: rollout[name] for name in ("observations", "actions", "rewards", "ended")},
    }
    optimizer = ppo.learner.optimizers[MAIN_OPTIMIZER]
    optimizer.restore(optimizer.state() | {"count": adam_step})
    ppo.learner.begin_iteration(0, np.random.default_rng(SEED))
    ppo.learner.fit(ppo_loss, batch)
    change = flat_weights(agent, names) - inputs["weights"]
    return inputs, {"advantages": batch["advantages"], "value_targets": batch["value_targets"], "weight_change": change}


def main(adam_step: int = ADAM_STEP, peer_venv: Path = Path(".venv-peer")) -> None:
    """Print how far apart the two results are, as a fraction of the norm of the peer's."""
    python = install_peer(peer_venv)
    # One epoch: later on, rounding puts single samples on different sides of the clip.
    experiment = Experiment(preset_config("breakout-standard").replace(epochs=1))
    inputs, ours = our_update(experiment, adam_step)
    with tempfile.TemporaryDirectory() as folder:
        asked = Path(folder, "inputs.npz")
        answered = Path(folder, "results.npz")
        np.savez(asked, **inputs)
        script = Path(__file__).with_name("peer_update.py")
        subprocess.run([python, script, json.dumps(experiment.to_data()), asked, answered], check=True)
        theirs = dict(np.load(answered))
    print(f"The rollout has {inputs['ended'].sum()} lost lives and {inputs['rewards'].sum():.0f} rewards.\n")
    errors = {name: np.linalg.norm(ours[name] - theirs[name]) / np.linalg.norm(theirs[name]) for name in ours}
    print_table(["Result", "Relative difference"], [[name, f"{error:.1e}"] for name, error in errors.items()])


if __name__ == "__main__":
    tyro.cli(main)
