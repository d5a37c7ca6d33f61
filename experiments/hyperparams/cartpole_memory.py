"""CartPole without its velocities, which an LSTM has to work out."""

import gymnasium as gym

from experiments.hyperparams.cartpole import config as cartpole
from ppo_mx import Schedule


def without_velocities(env: gym.Env) -> gym.Env:
    return gym.wrappers.TransformObservation(env, lambda state: state[::2], gym.spaces.Box(-5, 5, (2,)))


config = cartpole.replace(
    env_wrappers=[without_velocities],
    normalize_observations=True,  # The angle moves by thousandths from step to step.
    memory="lstm",
    memory_size=64,
    hidden_sizes=(64,),
    epsilon=Schedule(0.5, 0.0, 5_000),
)
