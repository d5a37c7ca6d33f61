"""Taxi, with the env's masks of legal actions."""

from experiments.hyperparams.discrete import config as discrete

config = discrete.replace(
    env="Taxi-v4",
    action_masks=True,
    total_steps=299_520,  # the last whole rollout within 300,000 steps
    normalize_observations=False,  # A one-hot state needs none.
    gamma=0.95,
    eval_episodes=100,
    eval_interval=100_000,
)
