"""Pong, with the CPU settings of the breakout preset."""

from experiments.hyperparams.breakout import config as breakout
from ppo_mx import Schedule

config = breakout.replace(
    env="Pong",
    total_steps=1_999_872,  # the last whole rollout within 2M steps, where published curves level off
    learning_rate=Schedule(5e-4, 0.0),
    # Pong's court reaches the screen's sides and lies higher than Breakout's, so the 60x60 crop differs.
    frame_height=78,
    frame_width=60,
    crop=(12, 6, 0, 0),
    # The court is grey, and uncentered it kills most of the first layer's filters.
    center_pictures=True,
)
