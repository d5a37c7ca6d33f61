"""MuJoCo locomotion: Hopper-v5, or another task by --env. Needs the mujoco extra."""

from experiments.hyperparams.continuous import config as continuous
from ppo_mx import Schedule

config = continuous.replace(
    env="Hopper-v5",
    total_steps=997_376,  # within a million steps, even where the last rollout runs over
    observation_clip=2.5,  # Ant's contact forces are rare and huge.
    hidden_sizes=(64, 64),
    value_hidden_sizes=(128, 128),
    activation="relu",
    layer_norm=True,
    initial_log_std=-1.0,
    num_envs=16,
    epochs=4,
    minibatch_size=256,
    fresh_advantages=True,
    gae_lambda=0.8,
    entropy_weight=0.003,
    optimizer="soap",
    learning_rate=Schedule(8e-4, 0.0),
    adam_beta2=0.99,
    adam_epsilon=1e-8,
    eval_interval=200_000,
)
