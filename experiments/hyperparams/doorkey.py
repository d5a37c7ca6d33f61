"""MiniGrid's DoorKey-5x5, from its Dict of a small picture and a direction. Needs the minigrid extra."""

from experiments.hyperparams.discrete import config as discrete

config = discrete.replace(
    env="minigrid:MiniGrid-DoorKey-5x5-v0",
    drop_observations=["mission"],
    total_steps=199_680,  # the last whole rollout within 200,000 steps
    normalize_observations=False,
    epochs=4,
    eval_episodes=100,
    eval_interval=100_000,
)
