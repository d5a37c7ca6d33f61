"""One Atari console as a Gymnasium env, a frame at a time."""

from typing import Any

import gymnasium as gym
import numpy as np
from ale_py import Action, ALEInterface, LoggerMode, roms

from ppo_mx.errors import InputError


def _available(name: str, value: int, choices: list[int]) -> int:
    if value not in choices:
        raise InputError(f"This game has no {name} {value}. It has: {', '.join(map(str, choices))}.")
    return value


class Emulator(gym.Env[np.ndarray, int]):
    """A game depends on its seed and actions alone, so it can be replayed.

    ale-py's own env reloads the ROM at every seeded reset, which takes as long as a short game.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 60}  # noqa: RUF012

    def __init__(
        self,
        rom: str,
        sticky_actions: float = 0.0,
        grayscale: bool = True,
        render_mode: str | None = None,
        *,
        full_action_space: bool = False,
        mode: int | None = None,
        difficulty: int | None = None,
    ) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self.ale = ALEInterface()
        self.ale.setInt("random_seed", 0)
        self.ale.setFloat("repeat_action_probability", 0.0)  # Drawn in `step`, from the episode's seed.
        self.ale.loadROM(str(roms.get_rom_path(rom)))
        if mode is not None:
            self.ale.setMode(_available("mode", mode, self.ale.getAvailableModes()))
        if difficulty is not None:
            self.ale.setDifficulty(_available("difficulty", difficulty, self.ale.getAvailableDifficulties()))
        self._power_on = self.ale.cloneState(include_rng=True)
        self._sticky_actions = sticky_actions
        self._screen = self.ale.getScreenGrayscale if grayscale else self.ale.getScreenRGB
        self._buttons = self.ale.getLegalActionSet() if full_action_space else self.ale.getMinimalActionSet()
        self._held = Action.NOOP
        self.render_mode = render_mode
        self.action_space = gym.spaces.Discrete(len(self._buttons))  # type: ignore[assignment]
        self.observation_space = gym.spaces.Box(0, 255, self._screen().shape, np.uint8)

    def get_action_meanings(self) -> list[str]:
        return [button.name for button in self._buttons]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.ale.restoreState(self._power_on)
        self.ale.reset_game()
        self._held = Action.NOOP
        return self._screen(), {"lives": self.ale.lives()}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not (self._sticky_actions and self.np_random.random() < self._sticky_actions):
            self._held = self._buttons[action]
        reward = self.ale.act(self._held)
        return self._screen(), reward, self.ale.game_over(), False, {"lives": self.ale.lives()}

    def render(self) -> Any:
        return self.ale.getScreenRGB()
