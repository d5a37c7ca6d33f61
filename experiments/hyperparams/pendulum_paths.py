"""Pendulum-v1 from whole episodes, with the fitted baseline and tanh-squashed actions."""

from experiments.hyperparams.pendulum import config as pendulum

config = pendulum.replace(
    total_steps=1_000_000,
    paths=25,
    num_envs=25,
    max_path_length=200,
    baseline="fitted",
    value_target="returns",
    action_bounding="tanh",
    num_minibatches=10,
    eval_interval=200_000,
)
