"""Acrobot-v1."""

from experiments.hyperparams.discrete import config as discrete

config = discrete.replace(
    env="Acrobot-v1",
    total_steps=499_712,  # the last whole rollout within 500,000 steps
    # Rewards say nothing until the first success, so each update sees more steps.
    num_envs=16,
    horizon=128,
    minibatch_size=256,
    entropy_weight=0.0,
    eval_interval=100_000,
)
