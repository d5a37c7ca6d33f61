"""MountainCarContinuous-v0, with state-dependent exploration."""

from experiments.hyperparams.continuous import config as continuous

config = continuous.replace(
    env="MountainCarContinuous-v0",
    total_steps=99_328,  # the last whole rollout within 100,000 steps
    gsde_interval=128,  # about one swing of the car
    initial_log_std=1.0,
    gamma=0.999,
    eval_interval=50_000,
)
