"""Any Atari game, by --env: the standard settings on whole 84x84 frames."""

from experiments.hyperparams.breakout_standard import config as standard
from ppo_mx import Schedule

config = standard.replace(learning_rate=Schedule(2.5e-4, 0.0))  # it spans whatever total_steps is
