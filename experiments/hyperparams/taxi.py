"""Taxi, with the env's masks of legal actions."""

from experiments.hyperparams.discrete import config as discrete
from ppo_mx import Schedule

config = discrete.replace(
    env="Taxi-v4",
    action_masks=True,
    total_steps=399_360,  # the last whole rollout within 400,000 steps
    normalize_observations=False,  # A one-hot state needs none.
    num_envs=16,
    epochs=4,
    minibatch_size=256,
    learning_rate=Schedule(3e-3, 0.0),
    entropy_weight=Schedule(0.1, 0.0),  # A policy that settles early never learns the way from some starts.
    gamma=0.95,
    gae_lambda=0.9,
    eval_episodes=100,
    eval_interval=100_000,
)
