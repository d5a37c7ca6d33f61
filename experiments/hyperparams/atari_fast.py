"""Any Atari game, by --env, with sticky actions: one recipe, tuned for CPUs."""

from atari import AtariConfig
from ppo_mx import Schedule

config = AtariConfig(
    env="Breakout",
    label="atari-fast",
    sticky_actions=0.25,
    total_steps=5_998_592,  # the last whole rollout within 6M steps
    frame_height=68,
    frame_width=68,
    normalize_pictures=True,
    hidden_sizes=(256,),
    layer_norm=True,
    clip_rewards=False,
    root_rewards=True,
    scale_rewards=True,
    fresh_start_on_life_loss=True,
    num_envs=32,
    horizon=64,
    epochs=2,
    minibatch_size=512,
    optimizer="soap",
    learning_rate=Schedule(1e-3, 0.0),
    adam_beta2=0.99,
    adam_epsilon=1e-8,
    gamma=0.997,
    gae_lambda=0.8,
    value_lambda=0.95,
    clip_range=0.2,
    value_clip_range=0.5,
    entropy_weight=Schedule(0.01, 0.001),
    epsilon=Schedule(1.0, 0.01, 50_000),
    workers=None,
    eval_interval=2_000_000,
)
