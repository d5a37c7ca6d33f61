"""A copy of the shipped preset, which test_learning.py trains to the end."""

from ppo_mx import Config, Schedule

config = Config(
    env="CartPole-v1",
    total_steps=99_840,
    num_envs=8,
    horizon=32,
    epochs=20,
    minibatch_size=256,
    gamma=0.99,
    gae_lambda=0.9,
    entropy_weight=0.0,
    learning_rate=Schedule(1e-3, 0.0),
    clip_range=Schedule(0.2, 0.0),
    epsilon=Schedule(1.0, 0.0, 20_000),
    value_clip_range=4.0,
    log_interval=5_000,
    eval_interval=25_000,
    eval_episodes=50,
    checkpoint_interval=25_000,
)
