"""Breakout, tuned for CPUs, with annealed epsilon and the clipped value loss."""

from experiments.hyperparams.breakout_standard import config as standard
from ppo_mx import Schedule

config = standard.replace(
    total_steps=9_999_360,  # the last whole rollout within 10M steps
    # 60x60 pixels without the score bar and the walls. The standard convolutions fit that size
    # exactly, and cost less than half of what they do on 84x84.
    frame_height=76,
    frame_width=66,
    crop=(12, 4, 3, 3),
    # More envs make each call of the emulator and of the network do more. The rollout is as large.
    num_envs=16,
    horizon=64,
    # Half the epochs, with larger steps to make up for them.
    epochs=2,
    learning_rate=Schedule(5e-4, 0.0, 10_000_000),
    clip_range=0.15,
    value_clip_range=0.15,
    value_weight=0.25,  # the usual 0.5, on half the squared error
    # The agent serves each new ball itself, and epsilon's floor keeps it pressing FIRE.
    fresh_start_on_life_loss=False,
    epsilon=Schedule(1.0, 0.01, 100_000),
    eval_interval=2_500_000,  # a good agent's games are long
)
