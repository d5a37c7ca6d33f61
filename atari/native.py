"""ale-py's C++ vector env, made to give what our wrappers give."""

from typing import Any

import gymnasium as gym
import numpy as np
from ale_py import ALEInterface, LoggerMode
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode, VectorWrapper
from gymnasium.vector.utils import batch_space

from atari.config import AtariConfig
from atari.fresh_starts import FreshStarts, opening_press
from atari.games import find_game
from atari.signals import learner_signals, lost_life
from atari.wrappers import crop


class NativeAtari(VectorWrapper):
    """`config` must have been checked: ale-py hangs or crashes on bad sizes."""

    def __init__(self, config: AtariConfig, num_envs: int, threads: int) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        games = AtariVectorEnv(
            find_game(config.env).rom,
            num_envs,
            num_threads=min(threads, num_envs),
            autoreset_mode=AutoresetMode.SAME_STEP,
            max_num_frames_per_episode=config.max_frames,
            repeat_action_probability=config.sticky_actions or 0.0,
            img_height=config.frame_height,
            img_width=config.frame_width,
            grayscale=config.grayscale,
            stack_num=config.frame_stack,
            frameskip=config.frame_skip,
            maxpool=config.max_pool,
            noop_max=config.noop_max,
            use_fire_reset=config.fire_on_reset,
            # Its own options for these lose the raw score, or restart the game at each lost life.
            reward_clipping=False,
            episodic_life=False,
            life_loss_info=False,
        )
        games.metadata = dict(games.metadata)  # ale-py shares one dict between all instances.
        super().__init__(games)
        self._config = config
        press = opening_press([button.name for button in games.ale.get_action_set()], config.fire_on_reset)
        self._starts = FreshStarts(num_envs, config.frame_stack, press)
        shape = self._arrange(np.zeros((1, *(games.single_observation_space.shape or ())), np.uint8)).shape[1:]
        self.single_observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.observation_space = batch_space(self.single_observation_space, num_envs)

    def _arrange(self, stacks: np.ndarray) -> np.ndarray:
        if not self._config.grayscale:
            stacks = np.moveaxis(stacks, -1, 2).reshape(len(stacks), -1, *stacks.shape[2:4])
        return crop(stacks, self._config.crop)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        stacks, info = self.env.reset(seed=np.array(seed) if isinstance(seed, list) else seed)  # type: ignore[arg-type]
        self._lives = info["lives"]
        self._starts.begin_games()
        return self._arrange(stacks), info

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        if actions.min() < 0 or actions.max() >= self.single_action_space.n:  # type: ignore[attr-defined]
            raise ValueError(f"The actions {actions} are not all in {self.single_action_space}.")  # ale-py would hang.
        stacks, rewards, terminated, truncated, info = self.env.step(self._starts.pressed(actions))
        config, over = self._config, terminated | truncated
        life_lost = lost_life(self._lives, info["lives"], over)
        self._lives = info["lives"]
        info |= learner_signals(rewards, life_lost, config.clip_rewards, config.terminal_on_life_loss)
        self._starts.count_step(life_lost & config.fresh_start_on_life_loss)
        if "final_obs" in info:
            info["final_obs"] = self._arrange(info["final_obs"])
            self._starts.blank_earlier_lives(info["final_obs"])
        self._starts.begin_games(over)
        stacks = self._arrange(stacks)
        self._starts.blank_earlier_lives(stacks)
        return stacks, rewards, terminated, truncated, info
