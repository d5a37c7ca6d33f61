"""Building the env that a config names."""

import os
from typing import Any

import gymnasium as gym

from ppo_mx.config import references
from ppo_mx.config.experiment import Recipe
from ppo_mx.errors import InputError
from ppo_mx.extras import install_hint, require_extra


def make_env(recipe: Recipe, render_mode: str | None = None, **vector_request: Any) -> Any:
    """One env. Given `num_envs` and `threads`, a factory that asks for them may return a vector env instead."""
    config = recipe.config
    if recipe.module:
        references.import_module(recipe.module, "This run")
    try:
        if config.env_factory is None:
            return _make_registered(config.env, render_mode)
        offered = {
            "config": config,
            "render_mode": render_mode,
            "num_envs": None,
            "threads": 1,
            **vector_request,
        }
        env = references.call_factory(config.env_factory, **offered)
    except gym.error.DependencyNotInstalled as error:
        missing = str(error).split(",")[0]
        raise InputError(f"env {config.env} cannot be made: {missing}. {install_hint('all')}") from None
    if not isinstance(env, (gym.Env, gym.vector.VectorEnv) if vector_request else gym.Env):
        raise InputError(f"env_factory must return a gymnasium.Env, but returned {env!r}.")
    return env


def _make_registered(env_id: str, render_mode: str | None) -> gym.Env[Any, Any]:
    module, _, name = env_id.rpartition(":")
    if module:
        references.import_module(module, f"env {env_id}")
    if name not in gym.registry:
        import ale_py  # noqa: F401  (registers the Atari ids)

        name = next((known for known in gym.registry if known.lower() == name.lower()), name)
    options: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
    try:
        # The checker's warnings would only repeat the faults that we report.
        return gym.make(name, disable_env_checker=True, **options)
    except gym.error.DependencyNotInstalled:
        raise
    except TypeError as error:
        if render_mode and "render_mode" in str(error):
            raise InputError(f"env {env_id!r} does not render: {error}") from None
        raise
    except gym.error.Error as error:
        raise InputError(f"env {env_id!r} cannot be made: {error}") from None


def make_rendering_env(recipe: Recipe) -> gym.Env[Any, Any]:
    env = make_env(recipe, "rgb_array")
    if env.render_mode != "rgb_array" or "rgb_array" not in env.metadata.get("render_modes", []):
        raise InputError(
            f"{env.unwrapped} does not render: it needs render_mode 'rgb_array', "
            "and an env factory has to take a render_mode argument."
        )
    return env


def make_watched_env(recipe: Recipe) -> gym.Env[Any, Any]:
    require_extra("video", "watch")
    if not any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")):
        raise InputError("watch needs a display, and there is none. Use `ppo-mx record` to make a video.")
    return gym.wrappers.HumanRendering(make_rendering_env(recipe))
