"""The rules that both back ends share, so an edit here changes both. Each takes one env's values or arrays of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

ALL = slice(None)
USUAL_COUNTER_SIZE = 10**6
COUNTER_SIZES = {
    "atlantis": 10**8,
    "solaris": 10**7,
    "darkchambers": 10**5,
    "mr_do": 10**5,
    "frogger": 10**4,
    "king_kong": 10**4,
    "tutankham": 10**4,
}
"""The score at which a ROM's counter is back at 0."""


def unwrap_reward(reward: Any, rom: str) -> Any:
    """Return the points that were won. ale-py gives the change of the game's counter, which may have rolled over."""
    size = COUNTER_SIZES.get(rom, USUAL_COUNTER_SIZE)
    has_rolled_over = reward < -0.9 * size
    return reward + size * has_rolled_over


def crop(frames: np.ndarray, margins: tuple[int, ...]) -> np.ndarray:
    """Drop the margins (top, bottom, left, right) from the last two axes."""
    top, bottom, left, right = margins
    height, width = frames.shape[-2:]
    return frames[..., top : height - bottom, left : width - right]


def lost_life(lives_before: Any, lives: Any, game_over: Any) -> Any:
    """Return whether a life ended and the game goes on."""
    # Some games show no lives for a few frames before they end, and that is one death, not two.
    return (lives < lives_before) & (lives > 0) & np.logical_not(game_over)


def learner_signals(
    reward: Any, life_lost: Any, clip_rewards: bool, terminal_on_life_loss: bool, root_rewards: bool = False
) -> dict[str, Any]:
    """Return the `info` entries that ppo_mx trains on in place of the game's reward and end."""
    signals = {}
    if clip_rewards:
        signals["learner_reward"] = np.sign(reward)
    elif root_rewards:
        signals["learner_reward"] = np.sign(reward) * np.sqrt(np.abs(reward, dtype=float))
    if terminal_on_life_loss:
        signals["learner_terminated"] = life_lost
    return signals


def opening_press(meanings: Sequence[str], fire: bool) -> int | None:
    """Return the action that begins a game, or None if no button is to be pressed."""
    if fire and "FIRE" in meanings:
        return meanings.index("FIRE")
    return None


class FreshStarts:
    """Begins each life as a game begins, in a batch of envs: with a press of FIRE, and with blank older frames.

    Breakout's ball vanishes some steps before its life is counted as lost. Without a fresh start, the last stack
    of one life, worth nothing, looks like the first of the next. In each method, `envs` selects from the batch.
    """

    def __init__(self, num_envs: int, frame_stack: int, press: int | None, each_game: bool) -> None:
        self._frame_stack = frame_stack
        self._press = press
        self._each_game = each_game
        self._must_press = np.zeros(num_envs, bool)
        self._steps_since_loss = np.full(num_envs, np.inf)

    def begin_games(self, envs: Any = ALL) -> None:
        """Note new games. With `each_game` they get a second press, since a sticky action can swallow the first."""
        self._steps_since_loss[envs] = np.inf
        self._must_press[envs] = self._each_game

    def count_step(self, life_lost: np.ndarray, envs: Any = ALL) -> None:
        """Note a step, and whether a life was lost in it."""
        self._steps_since_loss[envs] = np.where(life_lost, 0, self._steps_since_loss[envs] + 1)
        self._must_press[envs] = life_lost

    def with_presses(self, actions: np.ndarray, envs: Any = ALL) -> np.ndarray:
        """Return the actions, with the press in place of a life's first one, so that it costs no step of its own."""
        if self._press is None:
            return actions
        return np.where(self._must_press[envs], self._press, actions)

    def blank_earlier_lives(self, stacks: np.ndarray, envs: Any = ALL) -> None:
        """Zero the frames of earlier lives, in place. `stacks` is (envs, frames x channels, height, width)."""
        channels = stacks.shape[1] // self._frame_stack
        stale_frames = self._frame_stack - 1 - self._steps_since_loss[envs]
        for row in np.flatnonzero(stale_frames > 0):
            stacks[row, : int(stale_frames[row]) * channels] = 0
