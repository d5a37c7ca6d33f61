"""Breakout as the classic MXNet agent plays it. For comparison: its data is off-policy."""

from experiments.hyperparams.breakout_standard import config as standard
from ppo_mx import Schedule

config = standard.replace(
    epsilon_rule="greedy",
    epsilon=Schedule(1.0, 0.1, 900_000),
    entropy_weight=0.0,
    value_weight=1.0,
    value_clip_range=standard.clip_range,
    learning_rate=2.5e-4,
    max_grad_norm=None,
    fresh_start_on_life_loss=False,
)
