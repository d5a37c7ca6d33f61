"""MiniGrid's MemoryS7: see an object, walk a corridor, and pick its like. Needs the minigrid extra."""

from experiments.hyperparams.doorkey import config as doorkey

config = doorkey.replace(
    env="minigrid:MiniGrid-MemoryS7-v0",
    env_kwargs={"agent_view_size": 3},  # With the usual 7, one look takes in the whole corridor.
    total_steps=499_712,  # the last whole rollout within 500,000 steps
    memory="lstm",
    memory_size=64,
    num_envs=16,
    minibatch_size=256,
    eval_deterministic=False,
)
