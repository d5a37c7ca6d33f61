"""Any env with discrete actions, by --env."""

from ppo_mx import Config, Schedule

config = Config(
    total_steps=200_000,
    num_envs=8,
    horizon=64,
    epochs=10,
    minibatch_size=128,
    learning_rate=Schedule(1e-3, 0.0),
    epsilon=Schedule(0.5, 0.0, 5_000),
    normalize_observations=True,
    scale_rewards=True,
    log_interval=5_000,
    eval_interval=50_000,
    checkpoint_interval=50_000,
)
