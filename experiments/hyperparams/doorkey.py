"""MiniGrid's DoorKey-5x5, from its Dict of a small image and a direction. Needs the minigrid extra."""

from experiments.hyperparams.discrete import config as discrete

config = discrete.replace(
    env="minigrid:MiniGrid-DoorKey-5x5-v0",
    drop_observations=["mission"],
    total_steps=149_504,  # the last whole rollout within 150,000 steps
    normalize_observations=False,
    num_envs=16,
    epochs=4,
    minibatch_size=256,
    eval_episodes=100,
)
