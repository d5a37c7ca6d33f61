"""What many tests need: tiny configs, a look inside run folders, and ppo-mx in a process of its own."""

import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
from gymnasium import spaces

from experiments.cli import PPO_MX
from ppo_mx import Config
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.ppo import plan_envs
from ppo_mx.algorithm.rollout import Batch, Decision
from ppo_mx.config.experiment import Recipe
from ppo_mx.envs.open import open_envs
from ppo_mx.envs.spaces import Spaces
from ppo_mx.parallel.hardware import child_environment
from ppo_mx.run_folder.folder import RunFolder

ROOT = Path(__file__).parents[2]
TINY = {"num_envs": 2, "horizon": 16, "epochs": 2, "minibatch_size": 16, "total_steps": 128, "eval_interval": 0}
TINY_FLAGS = [f"--{name}={value}" for name, value in TINY.items()]
SCHEDULED = {"epsilon": 0.0, "learning_rate": 1e-3, "clip_range": 0.2, "value_clip_range": 0.2}
VECTORS = spaces.Box(-1, 1, (3,), np.float32)
FRAMES = spaces.Box(0, 255, (4, 44, 44), np.uint8)
TWO_ACTIONS = spaces.Discrete(2)


def toy(name):
    return f"toy_envs:{name}-v0"


def tiny(**settings):
    return Config(**TINY | settings)


def new_agent(config, observations=VECTORS, actions=TWO_ACTIONS):
    agent = Agent(config, Spaces(observations, actions, config))
    agent.model.initialize(0)
    return agent


def random_batch(agent, size, epsilon=0.0):
    """The agent's own decisions on random observations, with random advantages and targets."""
    rng, codec = np.random.default_rng(0), agent.spaces.observations
    observations = (rng.random((size, *codec.shape)) * (255 if codec.is_picture else 1)).astype(codec.dtype)
    decision = agent.decide(observations, rng, epsilon, agent.config.epsilon_rule == "greedy")
    return Batch(observations, *decision, *rng.normal(size=(2, size)))


def training_envs(config):
    return open_envs(Recipe(config), plan_envs(config))


def always(action):
    def decide(observations):
        count = len(observations)
        return Decision(np.full((count, 1), action), np.zeros((count, 2)), np.zeros(count))

    return decide


def flatten(arrays):
    return np.concatenate([arrays[name].ravel() for name in sorted(arrays)])


def weights(run):
    return flatten(RunFolder(run).read_policy()["weights"])


def column(run, name, table="metrics"):
    return [row[name] for row in getattr(RunFolder(run), table).read()]


def saved_steps(run):
    return RunFolder(run).checkpoints.steps()


def assert_same_run(run, other):
    np.testing.assert_array_equal(weights(run), weights(other))
    assert (run / "episodes.csv").read_text() == (other / "episodes.csv").read_text()


def run_process(*command, **options):
    command = [str(part) for part in command]
    return subprocess.run(command, env=child_environment(), capture_output=True, text=True, timeout=180, **options)


@contextmanager
def started(*arguments):
    """ppo-mx in the background. Whatever is left of it is killed afterwards."""
    command, pipes = [*PPO_MX, *map(str, arguments)], {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with psutil.Popen(command, env=child_environment(), text=True, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(psutil.Error):
                for member in [*process.children(recursive=True), process]:
                    member.kill()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.01)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
