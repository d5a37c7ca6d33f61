"""Three agents cover three landmarks: mpe2's simple_spread_v4, by MAPPO. Needs the agents extra."""

from ppo_mx import Config, Schedule

config = Config(
    env="simple_spread_v4",
    env_factory="mpe2.simple_spread_v4:parallel_env",
    central_critic=True,
    total_steps=3_000_000,
    num_envs=32,
    horizon=25,
    epochs=5,
    minibatch_size=600,
    hidden_sizes=(128, 128),
    activation="relu",
    layer_norm=True,
    optimizer="soap",
    learning_rate=Schedule(2e-3, 0.0),
    adam_beta2=0.99,
    gamma=0.9,
    gae_lambda=0.7,
    entropy_weight=Schedule(0.01, 0.0),
    normalize_observations=True,
    scale_rewards=True,
    log_interval=50_000,
    eval_interval=1_000_000,
    eval_episodes=100,
    checkpoint_interval=500_000,
)
