"""MuJoCo locomotion: Hopper-v5, or another task by --env. Needs the mujoco extra."""

from experiments.hyperparams.continuous import config as continuous
from ppo_mx import Schedule

config = continuous.replace(
    env="Hopper-v5",
    total_steps=999_424,  # the last whole rollout within a million steps
    horizon=256,
    learning_rate=Schedule(5e-4, 0.0),
    initial_log_std=-1.0,
    eval_interval=200_000,
)
