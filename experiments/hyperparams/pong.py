"""Pong, with the CPU settings of the breakout preset."""

from experiments.hyperparams.breakout import config as breakout
from ppo_mx import Schedule

config = breakout.replace(
    env="Pong",
    total_steps=2_999_296,  # the last whole rollout within 3M steps
    target_return=19.5,  # of a possible 21, and where published curves level off
    # With the breakout preset's two epochs and lower rate, the agent keeps repeating a rally that it loses.
    epochs=4,
    learning_rate=Schedule(7e-4, 0.0),
    # Pong's court reaches the screen's sides and lies higher than Breakout's, so the 60x60 crop differs.
    frame_height=78,
    frame_width=60,
    crop=(12, 6, 0, 0),
    # The court is grey, and uncentered it kills most of the first layer's filters.
    center_pictures=True,
)
