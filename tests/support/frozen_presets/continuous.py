"""Any env with Box actions, by --env."""

from ppo_mx import Config, Schedule

config = Config(
    env="Pendulum-v1",
    total_steps=500_000,
    num_envs=8,
    horizon=128,
    epochs=10,
    minibatch_size=128,
    learning_rate=Schedule(1e-3, 0.0),
    entropy_weight=0.0,
    initial_log_std=-0.5,
    normalize_observations=True,
    scale_rewards=True,
)
