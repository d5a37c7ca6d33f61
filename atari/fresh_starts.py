"""Beginning each life as a game begins, for either back end."""

from collections.abc import Sequence
from typing import Any

import numpy as np

ALL = slice(None)


def opening_press(meanings: Sequence[str], fire: bool) -> int | None:
    """The action that begins a game, if any does."""
    return meanings.index("FIRE") if fire and "FIRE" in meanings else None


class FreshStarts:
    """Follows a batch of envs.

    Breakout's ball vanishes some steps before its life is counted as lost. Without a fresh start, the last stack
    of one life, worth nothing, looks like the first of the next.
    """

    def __init__(self, num_envs: int, frame_stack: int, press: int | None, each_game: bool) -> None:
        self._frame_stack = frame_stack
        self._press, self._each_game = press, each_game
        self._must_press = np.zeros(num_envs, bool)
        self._steps_since_loss = np.full(num_envs, np.inf)

    def begin_games(self, envs: Any = ALL) -> None:
        """A game opens with a press of one frame, which a sticky action can swallow."""
        self._steps_since_loss[envs], self._must_press[envs] = np.inf, self._each_game

    def count_step(self, life_lost: np.ndarray, envs: Any = ALL) -> None:
        self._steps_since_loss[envs] = np.where(life_lost, 0, self._steps_since_loss[envs] + 1)
        self._must_press[envs] = life_lost

    def pressed(self, actions: np.ndarray, envs: Any = ALL) -> np.ndarray:
        """The press takes the place of a life's first action, so that it costs no step of its own."""
        return actions if self._press is None else np.where(self._must_press[envs], self._press, actions)

    def blank_earlier_lives(self, stacks: np.ndarray, envs: Any = ALL) -> None:
        """`stacks` is (envs, frames x channels, height, width), oldest first, and is changed in place."""
        channels = stacks.shape[1] // self._frame_stack
        stale_frames = self._frame_stack - 1 - self._steps_since_loss[envs]
        for row in np.flatnonzero(stale_frames > 0):
            stacks[row, : int(stale_frames[row]) * channels] = 0
