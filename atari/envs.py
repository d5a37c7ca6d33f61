"""The env factory of the Atari presets, and the emulator that the wrappers go around."""

from typing import Any

import gymnasium as gym
import numpy as np
from ale_py import Action, ALEInterface, LoggerMode, roms

from atari.config import AtariConfig
from atari.games import find_game
from atari.native import NativeAtari
from atari.rules import unwrap_reward
from atari.wrappers import wrap
from ppo_mx.envs.make import add_wrappers
from ppo_mx.errors import InputError


def make_env(
    config: AtariConfig, render_mode: str | None = None, num_envs: int | None = None
) -> gym.Env | gym.vector.VectorEnv:
    """Build one game in our wrappers, or a vector of games, inside the config's `env_wrappers`.

    Args:
        config: The game and its preprocessing. Observations are (frames x channels, height, width) uint8.
        render_mode: `"rgb_array"` lets the game render.
        num_envs: With the native back end, return a vector env of this many games.
    """
    config = config._validated()
    if num_envs and config._suite.has_pausable_envs():
        return add_wrappers(NativeAtari(config, num_envs), config)
    emulator = Emulator(
        find_game(config.env).rom,
        config.sticky_actions or 0.0,
        config.grayscale,
        render_mode,
        full_action_space=config.full_action_space,
        mode=config.mode,
        difficulty=config.difficulty,
    )
    return add_wrappers(wrap(emulator, config), config)


class Emulator(gym.Env[np.ndarray, int]):
    """One Atari console, which advances a frame a step. A game depends on its seed and actions alone.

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
            _check_available("mode", mode, self.ale.getAvailableModes())
            self.ale.setMode(mode)
        if difficulty is not None:
            _check_available("difficulty", difficulty, self.ale.getAvailableDifficulties())
            self.ale.setDifficulty(difficulty)
        self._power_on = self.ale.cloneState(include_rng=True)
        self._rom = rom
        self._sticky_actions = sticky_actions
        self._grayscale = grayscale
        if full_action_space:
            self._buttons = self.ale.getLegalActionSet()
        else:
            self._buttons = self.ale.getMinimalActionSet()
        self._held = Action.NOOP
        self.render_mode = render_mode
        self.action_space = gym.spaces.Discrete(len(self._buttons))  # type: ignore[assignment]
        self.observation_space = gym.spaces.Box(0, 255, self._screen().shape, np.uint8)

    def get_action_meanings(self) -> list[str]:
        return [button.name for button in self._buttons]

    def _screen(self) -> np.ndarray:
        if self._grayscale:
            return self.ale.getScreenGrayscale()
        return self.ale.getScreenRGB()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.ale.restoreState(self._power_on)
        self.ale.reset_game()
        self._held = Action.NOOP
        return self._screen(), {"lives": self.ale.lives()}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        sticks = self._sticky_actions > 0 and self.np_random.random() < self._sticky_actions
        if not sticks:
            self._held = self._buttons[action]
        reward = unwrap_reward(self.ale.act(self._held), self._rom)
        return self._screen(), reward, self.ale.game_over(), False, {"lives": self.ale.lives()}

    def render(self) -> Any:
        return self.ale.getScreenRGB()


def _check_available(name: str, value: int, choices: list[int]) -> None:
    if value not in choices:
        raise InputError(f"This game has no {name} {value}. It has: {', '.join(map(str, choices))}.")
