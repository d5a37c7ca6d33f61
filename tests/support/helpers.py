"""What many tests need: tiny configs, a look inside run folders, and ppo-mx in a process of its own."""

import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium import spaces

from command import PPO_MX
from ppo_mx import Config, ppo_loss
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.collector import Collector, plan_envs
from ppo_mx.algorithm.learner import Learner
from ppo_mx.algorithm.loss_data import OldLogProbs
from ppo_mx.algorithm.ppo import PPO
from ppo_mx.algorithm.rollout import with_values
from ppo_mx.arrays import as_batch
from ppo_mx.config.experiment import Experiment
from ppo_mx.config.schedules import scheduled_values
from ppo_mx.envs.open import open_envs
from ppo_mx.envs.spaces import Spaces
from ppo_mx.parallel.children import child_environment
from ppo_mx.parallel.hardware import cpu_flags
from ppo_mx.parallel.ranks import ALONE
from ppo_mx.run_folder.folder import RunFolder
from ppo_mx.runtime import open_runtime

ROOT = Path(__file__).parents[2]
TINY = {"num_envs": 2, "horizon": 16, "epochs": 2, "minibatch_size": 16, "total_steps": 128, "eval_interval": 0}
TINY_FLAGS = [f"--{name}={value}" for name, value in TINY.items()]
VECTORS = spaces.Box(-1, 1, (3,), np.float32)
FRAMES = spaces.Box(0, 255, (4, 44, 44), np.uint8)
TWO_ACTIONS = spaces.Discrete(2)
needs_python_3_11 = pytest.mark.skipif(sys.version_info < (3, 11), reason="EnvPool and mpe2 1.2 need Python 3.11")
needs_bfloat16 = pytest.mark.skipif("avx512bw" not in cpu_flags(), reason="bfloat16 needs AVX-512")


def toy(name):
    return f"toy_envs:{name}-v0"


def tiny(**settings):
    return Config(**TINY | settings)


def new_agent(config, observations=VECTORS, actions=TWO_ACTIONS):
    agent = Agent(config, Spaces(observations, actions, config))
    agent.model.initialize(0)
    return agent


def random_batch(agent, size):
    """The agent's own actions on random observations, with random advantages and targets."""
    rng, codec, scheduled = np.random.default_rng(0), agent.spaces.observations, scheduled_values(agent.config, 0)
    inputs = agent.blank_inputs(size) | codec.encode(codec.examples(size))
    chosen = agent.act(inputs, rng, scheduled["epsilon"], agent.config.epsilon_rule == "greedy")
    values = agent.values(inputs, np.zeros(size))
    batch = inputs | {"actions": chosen["actions"], "old_outputs": chosen["outputs"], "old_values": values}
    batch |= dict(zip(["advantages", "value_targets", "rewards"], rng.normal(size=(3, size)), strict=True))
    return as_batch(batch | {"old_log_probs": OldLogProbs(agent)(batch, scheduled["epsilon"])})


def learner(agent, bfloat16=False, ranks=ALONE):
    return Learner(agent, None, open_runtime(agent.model, agent.config.eager, bfloat16), ranks)


def update(learner, batch, learning_rate=1e-3, rng=None, loss=ppo_loss):
    learner.begin_iteration(0, rng or np.random.default_rng(0))
    return learner.fit(loss, batch, learning_rate=learning_rate)


def collect_batch(collector, agent):
    return PPO(agent, collector.envs, agent.runtime).make_batch(with_values(collect(collector), agent.values))


@contextmanager
def collecting(config):
    """A started collector, and its agent."""
    with closing(open_envs(Experiment(config), plan_envs(config))) as envs:
        agent = Agent(config, envs.spaces)
        agent.model.initialize(0)
        collector = Collector(agent, envs, agent.runtime)
        collector.start()
        yield collector, agent


def collect(collector):
    """A rollout, with what a test wants to see of its inside as three more fields."""
    rollout = collector.collect(np.random.default_rng(0), 0.0, 0)
    inputs = {name: rollout[name] for name in collector.inputs}
    return rollout | {"inputs": inputs, "successors": rollout._successors, "episodes": collector.episodes}


def stop_at(step):
    return [lambda iteration: iteration.step >= step and iteration.stop()]


def flatten(arrays):
    return np.concatenate([arrays[name].ravel() for name in sorted(arrays)])


def weights(run):
    return flatten(RunFolder(run).read_policy()["weights"])


def column(run, name, table="metrics"):
    return [row[name] for row in getattr(RunFolder(run), table).rows()]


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
