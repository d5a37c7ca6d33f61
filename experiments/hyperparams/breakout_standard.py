"""Breakout with the standard PPO settings for Atari, and no epsilon."""

from atari import AtariConfig
from ppo_mx import Schedule

config = AtariConfig(
    env="Breakout",
    total_steps=10_000_000,
    num_envs=8,
    horizon=128,
    epochs=4,
    minibatch_size=256,
    learning_rate=Schedule(2.5e-4, 0.0, 10_000_000),  # fixed, so a shorter run follows the published curve
    clip_range=0.1,
    gamma=0.99,
    gae_lambda=0.95,
    entropy_weight=0.01,
    value_weight=0.5,
    max_grad_norm=0.5,
    adam_epsilon=1e-5,
    fresh_start_on_life_loss=True,  # as in the wrappers of OpenAI baselines, Stable-Baselines3 and CleanRL
    workers=None,  # two MPI workers, if the mpi extra is installed
    eval_interval=1_000_000,
)
