"""Breakout, tuned for CPUs, with annealed epsilon and the clipped value loss."""

from atari import AtariConfig
from ppo_mx import Schedule

# The steps between auxiliary phases. A checkpoint at a multiple of them holds no waiting rollouts.
PHASE = 8 * 128 * 16

config = AtariConfig(
    env="Breakout",
    total_steps=244 * PHASE,  # just under 4M
    # The agent serves each new ball itself, and epsilon's floor keeps it pressing FIRE.
    fresh_start_on_life_loss=False,
    epsilon=Schedule(1.0, 0.01, 50_000),
    # 60x60 pixels, without the score bar and the walls.
    frame_height=76,
    frame_width=66,
    crop=(12, 4, 3, 3),
    normalize_pictures=True,
    # The network.
    conv_filters=(32, 32),
    conv_kernels=(8, 4),
    conv_strides=(4, 2),
    residual_blocks=2,
    hidden_sizes=(256,),
    layer_norm=True,
    value_bins=101,
    # Rewards count as in the game, so the bricks at the back are worth more.
    clip_rewards=False,
    scale_rewards=True,
    gamma=0.99,
    gae_lambda=0.8,
    value_lambda=0.9,
    # Many envs with short rollouts put many different walls into each batch.
    num_envs=128,
    horizon=16,
    epochs=2,
    minibatch_size=512,
    auxiliary_interval=8,
    clone_weight=2.0,
    # The loss and the optimiser.
    clip_range=0.2,
    value_clip_range=0.5,
    entropy_weight=Schedule(0.01, 0.001),
    optimizer="soap",
    learning_rate=Schedule(3e-3, 0.0),
    weight_decay=0.05,
    adam_beta2=0.99,
    adam_epsilon=1e-8,
    workers=None,  # two MPI workers, if the mpi extra is installed
    eval_interval=122 * PHASE,  # a good agent's games are long
    checkpoint_interval=24 * PHASE,
)
