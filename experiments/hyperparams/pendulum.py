"""Pendulum-v1 with a Gaussian policy."""

from experiments.hyperparams.continuous import config as continuous

config = continuous.replace(
    env="Pendulum-v1",
    total_steps=199_680,  # the last whole rollout within 200,000 steps
    gamma=0.95,  # a swing-up takes tens of steps
    initial_log_std=0.0,  # it also takes full torque
    eval_interval=50_000,
)
