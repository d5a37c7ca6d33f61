"""The rules for episodes are the same for every type of env."""

from contextlib import closing, contextmanager

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from helpers import tiny
from ppo_mx.config.experiment import Experiment
from ppo_mx.envs import runner
from ppo_mx.envs.interface import EnvPlan
from ppo_mx.envs.open import open_envs
from ppo_mx.seeds import Stream
from toy_teams import Relay


class Walk(gym.Env):
    """It shows its time and the sum of its actions, pays 2 a step, and terminates after `length` steps."""

    observation_space = gym.spaces.Box(0, np.inf, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=5):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.state = np.zeros(2, np.float32)
        return self.state, {}

    def step(self, action):
        self.state += (1, action)
        return self.state, 2.0, self.state[0] == self.length, False, {"time": self.state[0]}


def walks(mode):
    return lambda num_envs: SyncVectorEnv([Walk] * num_envs, autoreset_mode=mode)


@contextmanager
def opened(count=3, max_steps=None, **settings):
    plan = EnvPlan(range(count), 0, Stream.TRAINING, max_steps, prefers_vector=True)
    with closing(open_envs(Experiment(tiny(**settings)), plan)) as envs:
        yield envs


def step(envs, active, action=1):
    return envs.step(np.full((len(active) * envs.spaces.rows_per_env, 1), action, np.float32), active)


@pytest.mark.parametrize("factory", [Walk, *map(walks, AutoresetMode)], ids=["single", *map(str, AutoresetMode)])
@pytest.mark.parametrize(("cap", "length", "capped"), [(None, 5, False), (5, 5, False), (3, 3, True)])
def test_episodes_of_some_envs_end_by_themselves_or_at_the_cap(factory, cap, length, capped):
    with opened(max_steps=cap, env_factory=factory, info_keys=["time"]) as envs:
        envs.reset()
        results = []
        while len(results) < 4:
            steps = step(envs, [0, 2])
            results += steps.episodes
            last = {row: observation["observations"].tolist() for row, observation in steps.last_observations.items()}
            assert last == ({0: [length, length], 1: [length, length]} if steps.episodes else {})
    assert results == [(env, 2 * length, length, capped, capped, {"time": length}) for env in (0, 2, 0, 2)]


def test_a_cap_ends_the_episode_of_every_agent_that_acted():
    with opened(max_steps=2, env_factory=Relay, info_keys=["time"], drop_observations=["action_mask"]) as envs:
        envs.reset()
        step(envs, [1, 2])
        steps = step(envs, [1, 2])
    assert steps.valid.tolist() == [True, True, False] * 2
    assert steps.terminated.tolist() == [True, False, False] * 2
    assert {row: last["observations"][1] for row, last in steps.last_observations.items()} == {0: 2, 1: 2, 3: 2, 4: 2}
    assert [(result.env, result.length, result.capped) for result in steps.episodes] == [(1, 2, True), (2, 2, True)]
    assert [result.score for result in steps.episodes] == [steps.rewards[0] / 2, steps.rewards[3] / 2]


def test_a_saved_state_outlasts_later_steps_and_is_replayed(monkeypatch):
    monkeypatch.setattr(runner, "MIN_LOG_ROOM", 2)
    settings = {"env_factory": Walk, "env_kwargs": {"length": 20}}
    with opened(**settings) as envs:
        envs.reset()
        for time in range(27):
            step(envs, [0, 1, 2] if time < 9 else [0, 2], action=time % 2)
        states = envs.state()
        for _ in range(30):
            step(envs, [0, 1, 2])
    assert [state["actions"].tolist() for state in states[:2]] == [[0, 1, 0, 1, 0, 1, 0], [0, 1, 0, 1, 0, 1, 0, 1, 0]]
    with opened(**settings) as envs:
        observations, times, reasons = envs.restore(states)
        assert (observations["observations"].tolist(), times) == ([[7, 3], [9, 4], [7, 3]], [7, 9, 7])
        assert reasons == [None] * 3


def test_only_the_envs_that_cannot_be_replayed_begin_afresh(monkeypatch):
    monkeypatch.setattr(runner, "MIN_LOG_ROOM", 2)
    monkeypatch.setattr(runner, "MAX_REPLAY_STEPS", 6)
    with opened(env_factory=Walk, env_kwargs={"length": 20}) as envs:
        envs.reset()
        for time in range(15):
            step(envs, [env for env, count in enumerate([15, 6, 2]) if time < count])
        states = envs.state()
    with opened(env_factory=Walk, env_kwargs={"length": 4}) as envs:
        observations, times, reasons = envs.restore(states)
        assert [state["episode"] for state in envs.state()] == [1, 1, 0]
    assert (observations["observations"].tolist(), times) == ([[0, 0], [0, 0], [2, 2]], [0, 0, 2])
    assert "too long to replay" in reasons[0]
    assert "did not repeat itself" in reasons[1]
    assert reasons[2] is None
