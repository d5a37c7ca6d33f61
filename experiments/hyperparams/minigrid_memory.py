"""MiniGrid's MemoryS7: see an object, walk a corridor, and pick its like. Needs the minigrid extra."""

from typing import Any

import gymnasium as gym

from experiments.hyperparams.doorkey import config as doorkey
from ppo_mx import Schedule


class StartAtTheCue(gym.Wrapper):
    """The env starts anywhere in the corridor. Finding the way back to the cue is exploration, and not memory."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        _, info = self.env.reset(seed=seed, options=options)
        grid: Any = self.unwrapped
        grid.agent_pos = (1, grid.height // 2)
        return grid.gen_obs(), info


config = doorkey.replace(
    env="minigrid:MiniGrid-MemoryS7-v0",
    env_kwargs={"agent_view_size": 3},  # With the usual 7, one look takes in the cue and both choices.
    env_wrappers=[StartAtTheCue, "minigrid.wrappers:OneHotPartialObsWrapper"],  # A key is 5 and a ball 6, otherwise.
    picture_layout="flat",
    hidden_sizes=(64,),
    activation="relu",
    total_steps=299_008,  # the last whole rollout within 300,000 steps
    learning_rate=Schedule(3e-3, 0.0),
    gamma=0.95,
    epochs=8,
    entropy_weight=Schedule(0.15, 0.0),  # A policy that settles on one side early never learns of the other.
    normalize_observations=True,
    scale_rewards=False,
    eval_deterministic=False,
    memory="lstm",
    memory_size=64,
)
