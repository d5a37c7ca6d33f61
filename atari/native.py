"""ale-py's C++ vector env, made to give what our wrappers give."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from ale_py import ALEInterface, LoggerMode
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from atari.config import AtariConfig
from atari.fresh_starts import FreshStarts, opening_press
from atari.games import find_game
from atari.signals import learner_signals, lost_life
from atari.wrappers import crop

# A seeded reset reloads the ROM, which takes as long as 400 steps. But a resume replays all steps since the last one.
REPLAYED_STEPS, FEWEST_STEPS_BETWEEN_SEEDS = 96_000, 3000
UNSEEDED, FULL_STRENGTH = -1, np.ones(1, np.float32)
Step = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


def _game(config: AtariConfig) -> Any:
    """ale-py steps all of a vector's games. In a vector of its own a game can rest, as in a replay or an evaluation."""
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
    """`config` must have been checked: ale-py hangs or crashes on bad sizes."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, config: AtariConfig, num_envs: int) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self._vectors = [_game(config) for _ in range(num_envs)]
        self._config, self.num_envs = config, num_envs
        self.steps_between_seeds = max(REPLAYED_STEPS // config.num_envs, FEWEST_STEPS_BETWEEN_SEEDS)
        first = self._vectors[0]
        press = opening_press([button.name for button in first.ale.get_action_set()], config.fire_on_reset)
        self._starts = FreshStarts(num_envs, config.frame_stack, press, config._fires_again)
        self._lives = np.zeros(num_envs, int)
        shape = self._arrange(np.zeros((1, *first.single_observation_space.shape), np.uint8)).shape[1:]
        self.single_observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.single_action_space = first.single_action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def _arrange(self, stacks: np.ndarray) -> np.ndarray:
        if not self._config.grayscale:
            stacks = np.moveaxis(stacks, -1, 2).reshape(len(stacks), -1, *stacks.shape[2:4])
        return crop(stacks, self._config.crop)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        seeds = range(seed, seed + self.num_envs) if isinstance(seed, int) else seed
        return self.reset_some([UNSEEDED] * self.num_envs if seeds is None else seeds, range(self.num_envs))

    def reset_some(self, seeds: Sequence[int], positions: Sequence[int]) -> tuple[np.ndarray, dict[str, Any]]:
        rows = np.array(positions)
        results = [self._vectors[row].ale.reset([0], [seed]) for row, seed in zip(rows, seeds, strict=True)]
        stacks = np.concatenate([stack for stack, _ in results])
        self._lives[rows] = [info["lives"][0] for _, info in results]
        self._starts.begin_games(rows)
        return self._arrange(stacks), {"lives": self._lives[rows]}

    def step(self, actions: np.ndarray) -> Step:
        return self.step_some(actions, range(self.num_envs))

    def _emulate(self, actions: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
        """Stacks, rewards, terminated, truncated, lives, and the last stacks of games that ended."""
        games = [self._vectors[row].ale for row in rows.tolist()]
        for game, action in zip(games, actions.astype(np.int64)[:, None], strict=True):
            game.send(action, FULL_STRENGTH)
        received = [game.recv() for game in games]
        columns = [
            np.concatenate(column) for column in zip(*((*step[:4], step[4]["lives"]) for step in received), strict=True)
        ]
        has_ending = any("final_obs" in step[4] for step in received)
        return [
            *columns,
            np.concatenate([step[4].get("final_obs", step[0]) for step in received]) if has_ending else columns[0],
        ]

    def step_some(self, actions: np.ndarray, positions: Sequence[int]) -> Step:
        if actions.min() < 0 or actions.max() >= self.single_action_space.n:  # type: ignore[attr-defined]
            raise ValueError(f"The actions {actions} are not all in {self.single_action_space}.")  # ale-py would hang.
        config, rows = self._config, np.array(positions)
        stacks, rewards, terminated, truncated, lives, finals = self._emulate(self._starts.pressed(actions, rows), rows)
        over = terminated | truncated
        life_lost = lost_life(self._lives[rows], lives, over)
        self._lives[rows] = lives
        info = {
            "lives": lives,
            **learner_signals(
                rewards, life_lost, config.clip_rewards, config.terminal_on_life_loss, config.root_rewards
            ),
        }
        self._starts.count_step(life_lost & config.fresh_start_on_life_loss, rows)
        if over.any():
            info["final_obs"] = self._arrange(finals)
            self._starts.blank_earlier_lives(info["final_obs"], rows)
            self._starts.begin_games(rows[over])
        stacks = self._arrange(stacks)
        self._starts.blank_earlier_lives(stacks, rows)
        return stacks, rewards, terminated, truncated, info

    def close_extras(self, **kwargs: Any) -> None:
        self._vectors.clear()  # Their threads end with them.
