"""CartPole without its velocities, which an LSTM has to work out."""

import gymnasium as gym

from ppo_mx import Config, Schedule


def without_velocities(env: gym.Env) -> gym.Env:
    return gym.wrappers.TransformObservation(env, lambda state: state[::2], gym.spaces.Box(-5, 5, (2,)))


config = Config(
    env="CartPole-v1",
    env_wrappers=[without_velocities],
    total_steps=99_840,  # the last whole rollout within 100,000 steps
    memory="lstm",
    memory_size=64,
    hidden_sizes=(64,),
    activation="relu",
    normalize_observations=True,  # The angle moves by thousandths from step to step.
    scale_rewards=True,
    num_envs=8,
    horizon=32,
    epochs=10,
    minibatch_size=256,
    gamma=0.98,
    gae_lambda=0.9,
    entropy_weight=0.0,
    learning_rate=Schedule(3e-3, 0.0),
    eval_interval=50_000,
    eval_episodes=50,
)
