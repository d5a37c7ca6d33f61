"""Pong, with the recipe of the breakout preset."""

from experiments.hyperparams.breakout import PHASE
from experiments.hyperparams.breakout import config as breakout

config = breakout.replace(
    env="Pong",
    total_steps=92 * PHASE,  # 1.5M
    # Pong's court reaches the screen's sides and lies higher than Breakout's, so the 60x60 crop differs.
    frame_height=78,
    frame_width=60,
    crop=(12, 6, 0, 0),
)
