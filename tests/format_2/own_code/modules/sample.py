"""Code of a user's, of every kind that a run saves."""

import functools
from dataclasses import dataclass

import gymnasium as gym

import ppo_mx
from ppo_mx.networks import ActorCritic, nn


@dataclass(frozen=True, kw_only=True)
class SampleConfig(ppo_mx.Config):
    weight: float | ppo_mx.Schedule = 0.0


class Counting(gym.Wrapper):
    steps = 0

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.steps += 1
        return observation, reward + self.steps / 100, *rest

    def state_dict(self):
        return {(1, 2): self.steps}

    def load_state_dict(self, state):
        self.steps = state[1, 2]


def hook(rollout, state, factor):
    rollout.level = state["level"] = state.get("level", 1.0) * factor


def loss(F, data, config):
    return {"loss": ppo_mx.ppo_loss(F, data, config)["loss"] + data.weight * data.level * data.kl}


config = SampleConfig(
    env_wrappers=[Counting],
    network_factory=lambda num_outputs: ActorCritic(num_outputs, lambda: nn.Dense(4, "tanh"), shared_trunk=True),
    rollout_hook=functools.partial(hook, factor=2.0),
    loss_function=loss,
    optimizer="mxnet.optimizer:Nadam",
    weight=ppo_mx.Schedule.piecewise([(0, 1), (100, 2), (200, 0)]),
)
