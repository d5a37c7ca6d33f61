"""Any Atari game, by --env, with sticky actions: one recipe, tuned for CPUs."""

from atari import AtariConfig
from ppo_mx import Schedule

# The steps between auxiliary phases. A checkpoint at a multiple of them holds no waiting rollouts.
PHASE = 8 * 32 * 64

config = AtariConfig(
    env="Breakout",
    sticky_actions=0.25,
    total_steps=366 * PHASE,  # just under 6M
    frame_height=68,
    frame_width=68,
    normalize_pictures=True,
    conv_filters=(32, 32),
    conv_kernels=(8, 4),
    conv_strides=(4, 2),
    residual_blocks=2,
    hidden_sizes=(256,),
    layer_norm=True,
    value_bins=101,
    clip_rewards=False,
    root_rewards=True,
    scale_rewards=True,
    fresh_start_on_life_loss=True,
    num_envs=32,
    horizon=64,
    epochs=2,
    minibatch_size=512,
    auxiliary_interval=8,
    clone_weight=2.0,
    optimizer="soap",
    learning_rate=Schedule(3e-3, 0.0),
    weight_decay=0.05,
    adam_beta2=0.99,
    adam_epsilon=1e-8,
    gamma=0.997,
    gae_lambda=0.9,
    value_lambda=0.95,
    clip_range=0.2,
    value_clip_range=0.5,
    entropy_weight=Schedule(0.02, 0.002),
    epsilon=Schedule(1.0, 0.01, 50_000),
    workers=None,
    eval_deterministic=True,
    eval_interval=122 * PHASE,
    checkpoint_interval=24 * PHASE,
)
