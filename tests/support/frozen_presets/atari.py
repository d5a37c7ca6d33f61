"""Breakout on small frames."""

from atari import AtariConfig
from ppo_mx import Schedule

config = AtariConfig(
    num_envs=16,
    frame_height=48,
    frame_width=44,
    crop=(4, 0, 0, 0),
    hidden_sizes=32,
    epsilon=Schedule(1.0, 0.01, 100_000),
    value_clip_range=0.15,
    workers=None,
)
