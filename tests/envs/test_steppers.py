"""Training's log, `evaluate` and a plain loop agree on every kind of env stepper."""

import functools

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from pettingzoo import ParallelEnv

import ppo_mx
from atari import AtariConfig
from helpers import TINY, column
from ppo_mx.networks import nn
from toy_envs import Toy

gym.register_envs(ale_py)


class Always(nn.HybridBlock):
    """Whatever it sees, it takes one action."""

    def __init__(self, action, action_count):
        super().__init__()
        self.value = nn.Dense(1)
        self.logits = [100.0 * (index == action) for index in range(action_count)]

    def hybrid_forward(self, F, observations):
        values = self.value(F.cast(observations, "float32") * 0)
        return F.concat(*[values * 0 + logit for logit in self.logits], dim=1), values.reshape(-1)


class Stairs(Toy):
    """Action 1 pays 1, 2, 3 and so on, but the learner is told other rewards, and of an end at each step."""

    length = 5

    def pay(self, action):
        return float(action * (self.time + 1))

    def step(self, action):
        return *super().step(action)[:4], {"learner_reward": -1.0, "learner_terminated": True}


def stairs(limit):
    return gym.make("Stairs-v0", max_episode_steps=limit)


def vector_of_stairs(num_envs, limit, vector=SyncVectorEnv, mode=AutoresetMode.NEXT_STEP):
    return vector([functools.partial(stairs, limit)] * num_envs, autoreset_mode=mode)


class TeamOnStairs(ParallelEnv):
    """Each of two agents plays its own copy."""

    possible_agents = ("first", "second")

    def __init__(self, limit):
        self.envs = {agent: stairs(limit) for agent in self.possible_agents}

    def observation_space(self, agent):
        return Stairs.observation_space

    def action_space(self, agent):
        return Stairs.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {agent: env.reset(seed=seed)[0] for agent, env in self.envs.items()}, {}

    def step(self, actions):
        results = [self.envs[agent].step(actions[agent]) for agent in self.agents]
        return tuple(dict(zip(self.agents, part, strict=True)) for part in zip(*results, strict=True))


def stairs_cases(limit):
    steppers = {
        "single": {"env_factory": stairs},
        "paths": {"env_factory": stairs, "paths": 4},
        "async": {"env_factory": functools.partial(vector_of_stairs, vector=AsyncVectorEnv)},
        "pettingzoo": {"env_factory": TeamOnStairs, "total_steps": 64},
    }
    for mode in AutoresetMode:
        steppers[mode.value] = {"env_factory": functools.partial(vector_of_stairs, mode=mode)}
    for name, settings in steppers.items():
        config = ppo_mx.Config(**TINY | {"total_steps": 1, "env_kwargs": {"limit": limit}} | settings)
        yield pytest.param(config, functools.partial(stairs, limit), 1, id=f"stairs-{limit}-{name}")


def cartpole_cases():
    """No pole falls in six steps."""
    for vector_env in ("none", "gymnasium", "envpool"):
        config = ppo_mx.Config(**TINY, env_kwargs={"max_episode_steps": 6}, vector_env=vector_env)
        reference = functools.partial(gym.make, "CartPole-v1", max_episode_steps=6)
        yield pytest.param(config.replace(total_steps=1), reference, 1, id=f"cartpole-{vector_env}")


def qbert_cases():
    """Qbert hops down the pyramid and off it, until all his lives are gone."""
    two_games = TINY | {"num_envs": 1, "horizon": 730, "total_steps": 1, "epochs": 1, "minibatch_size": 730}
    frames = {"img_height": 8, "img_width": 8, "use_fire_reset": False}
    ours = AtariConfig(**two_games, env="Qbert", noop_max=0, fire_on_reset=False, frame_height=8, frame_width=8)
    theirs = ppo_mx.Config(**two_games, env="ALE/Qbert-v5", vector_env="gymnasium", env_kwargs=frames | {"noop_max": 0})
    steppers = {
        "wrappers": ours.replace(backend="wrappers"),
        "native": ours,
        "ale-py": theirs,
        "envpool": theirs.replace(env="Qbert-v5", vector_env="envpool", env_kwargs=frames | {"noop_max": 1}),
    }
    reference = functools.partial(gym.make, "ALE/Qbert-v5", repeat_action_probability=0.0, obs_type="ram")
    for name, config in steppers.items():
        yield pytest.param(config, reference, 5, id=f"qbert-{name}", marks=pytest.mark.slow)


def play(env, action):
    """Return one episode's return and length."""
    env.reset(seed=0)
    rewards = []
    is_over = False
    while not is_over:
        _, reward, terminated, truncated, _ = env.step(action)
        rewards.append(reward)
        is_over = terminated or truncated
    return np.sum(rewards), len(rewards)


@pytest.mark.parametrize(
    ("config", "make_reference", "action"), [*stairs_cases(9), *stairs_cases(3), *cartpole_cases(), *qbert_cases()]
)
def test_the_log_an_evaluation_and_a_plain_loop_agree(config, make_reference, action):
    if config.vector_env == "envpool":
        pytest.importorskip("envpool")  # It needs Python 3.11.
    reference = make_reference()
    expected = play(reference, action)
    network = functools.partial(Always, action=action, action_count=int(reference.action_space.n))
    run = ppo_mx.train(config.replace(network_factory=network), "run", quiet=True)
    logged = list(zip(column(run, "return", "episodes"), column(run, "length", "episodes"), strict=True))
    score = ppo_mx.evaluate(run, episodes=config.num_envs)
    assert expected[0] > 0
    assert len(logged) >= 2
    assert set(logged) == set(zip(score["returns"], score["lengths"], strict=True)) == {expected}
    assert score["cut"] == 0
