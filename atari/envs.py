"""The env factory of the Atari presets."""

import gymnasium as gym

from atari.config import AtariConfig
from atari.emulator import Emulator
from atari.games import find_game
from atari.native import NativeAtari
from atari.wrappers import FrameSkip, FrameStack, FreshStart, LearnerSignals, RandomStart, Resize


def make_env(
    config: AtariConfig, render_mode: str | None = None, num_envs: int | None = None
) -> gym.Env | gym.vector.VectorEnv:
    """Build one game in our wrappers, or a vector of games.

    Args:
        config: The game and its preprocessing. Observations are (frames x channels, height, width) uint8.
        render_mode: `"rgb_array"` lets the game render.
        num_envs: With the native back end, return a vector env of this many games.
    """
    config = config._validated()
    if num_envs and config._has_pausable_envs():
        return NativeAtari(config, num_envs)
    switches = {name: getattr(config, name) for name in ("full_action_space", "mode", "difficulty")}
    emulator = Emulator(
        find_game(config.env).rom, config.sticky_actions or 0.0, config.grayscale, render_mode, **switches
    )
    return wrap(emulator, config)


def wrap(game: gym.Env, config: AtariConfig) -> gym.Env:
    """Preprocess a game that advances one frame a step."""
    game = RandomStart(game, config.noop_max, config.fire_on_reset)
    game = gym.wrappers.TimeLimit(game, config.max_frames)
    game = FrameSkip(game, config.frame_skip, config.max_pool)
    game = Resize(game, config.frame_height, config.frame_width, config.crop)
    game = FrameStack(game, config.frame_stack)
    game = LearnerSignals(game, config.clip_rewards, config.terminal_on_life_loss, config.root_rewards)
    cases = config.fresh_start_on_life_loss, config._fires_again
    return FreshStart(game, config.frame_stack, config.fire_on_reset, *cases) if any(cases) else game
