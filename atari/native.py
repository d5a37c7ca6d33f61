"""The native back end: ale-py's C++ vector env, made to give what our wrappers give."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from ale_py import ALEInterface, LoggerMode
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from atari.config import AtariConfig
from atari.games import find_game
from atari.rules import FreshStarts, crop, learner_signals, lost_life, opening_press, unwrap_reward

# A seeded reset reloads the ROM, which takes as long as 400 steps. But a resume replays all steps since the last one.
REPLAYED_STEPS = 96_000
FEWEST_STEPS_BETWEEN_SEEDS = 3000
UNSEEDED = -1
FULL_STRENGTH = np.ones(1, np.float32)  # of a paddle's movement
Reset = tuple[np.ndarray, dict[str, Any]]
Step = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


def _make_game(config: AtariConfig) -> Any:
    """Return a vector env of one game. ale-py steps all of a vector's games, and ours must be able to pause."""
    return AtariVectorEnv(
        find_game(config.env).rom,
        num_envs=1,
        num_threads=1,
        autoreset_mode=AutoresetMode.SAME_STEP,
        max_num_frames_per_episode=config.max_frames,
        repeat_action_probability=config.sticky_actions or 0.0,
        full_action_space=config.full_action_space,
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


class NativeAtari(VectorEnv):
    """A vector of games, of which some can be stepped and seeded alone, as in a replay or an evaluation.

    `config` must have been validated: ale-py hangs or crashes on bad sizes.
    """

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, config: AtariConfig, num_envs: int) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self.num_envs = num_envs
        self.steps_between_seeds = max(REPLAYED_STEPS // config.num_envs, FEWEST_STEPS_BETWEEN_SEEDS)
        self._config = config
        self._rom = find_game(config.env).rom
        self._games = [_make_game(config) for _ in range(num_envs)]
        self._lives = np.zeros(num_envs, int)

        first = self._games[0]
        meanings = [button.name for button in first.ale.get_action_set()]
        press = opening_press(meanings, config.fire_on_reset)
        self._starts = FreshStarts(num_envs, config.frame_stack, press, config._fires_again)
        self._action_count = len(meanings)

        blank_stacks = np.zeros((1, *first.single_observation_space.shape), np.uint8)
        self.single_observation_space = gym.spaces.Box(0, 255, self._arrange(blank_stacks).shape[1:], np.uint8)
        self.single_action_space = first.single_action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def _arrange(self, stacks: np.ndarray) -> np.ndarray:
        """Crop ale-py's stacks, and give them the shape (games, frames x channels, height, width)."""
        if not self._config.grayscale:
            count, _, height, width, _ = stacks.shape
            stacks = np.moveaxis(stacks, -1, 2).reshape(count, -1, height, width)
        return crop(stacks, self._config.crop)

    def reset(self, *, seed: Any = None, options: Any = None) -> Reset:
        if seed is None:
            seeds = [UNSEEDED] * self.num_envs
        elif isinstance(seed, int):
            seeds = list(range(seed, seed + self.num_envs))
        else:
            seeds = seed
        return self.reset_some(seeds, range(self.num_envs))

    def reset_some(self, seeds: Sequence[int], positions: Sequence[int]) -> Reset:
        """Reset the games at these positions."""
        stacks = []
        for position, seed in zip(positions, seeds, strict=True):
            stack, info = self._games[position].ale.reset([0], [seed])
            stacks.append(stack)
            self._lives[position] = info["lives"][0]
        rows = np.array(positions)
        self._starts.begin_games(rows)
        return self._arrange(np.concatenate(stacks)), {"lives": self._lives[rows]}

    def step(self, actions: np.ndarray) -> Step:
        return self.step_some(actions, range(self.num_envs))

    def step_some(self, actions: np.ndarray, positions: Sequence[int]) -> Step:
        """Step the games at these positions."""
        if actions.min() < 0 or actions.max() >= self._action_count:  # ale-py would hang.
            raise ValueError(f"The actions {actions} are not all in {self.single_action_space}.")
        config = self._config
        rows = np.array(positions)
        actions = self._starts.with_presses(actions, rows)
        stacks, rewards, terminated, truncated, info = self._emulate(actions, positions)
        rewards = unwrap_reward(rewards, self._rom)

        game_over = terminated | truncated
        life_lost = lost_life(self._lives[rows], info["lives"], game_over)
        self._lives[rows] = info["lives"]
        info |= learner_signals(
            rewards, life_lost, config.clip_rewards, config.terminal_on_life_loss, config.root_rewards
        )

        self._starts.count_step(life_lost & config.fresh_start_on_life_loss, rows)
        if "final_obs" in info:
            self._starts.blank_earlier_lives(info["final_obs"], rows)
            self._starts.begin_games(rows[game_over])
        self._starts.blank_earlier_lives(stacks, rows)
        return stacks, rewards, terminated, truncated, info

    def _emulate(self, actions: np.ndarray, positions: Sequence[int]) -> Step:
        """Step the games side by side, and join their results. The info has `final_obs` if any game has ended."""
        games = [self._games[position].ale for position in positions]
        for game, action in zip(games, actions.astype(np.int64).reshape(-1, 1), strict=True):
            game.send(action, FULL_STRENGTH)
        results = [game.recv() for game in games]
        stacks, rewards, terminated, truncated, infos = zip(*results, strict=True)

        joined_info = {"lives": np.concatenate([info["lives"] for info in infos])}
        if any("final_obs" in info for info in infos):
            final_stacks = [info.get("final_obs", stack) for info, stack in zip(infos, stacks, strict=True)]
            joined_info["final_obs"] = self._arrange(np.concatenate(final_stacks))
        return (
            self._arrange(np.concatenate(stacks)),
            np.concatenate(rewards),
            np.concatenate(terminated),
            np.concatenate(truncated),
            joined_info,
        )

    def close_extras(self, **kwargs: Any) -> None:
        self._games.clear()  # Their threads end with them.
