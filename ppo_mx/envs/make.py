"""Building the env that a config names."""

import copy
import os
import re
from pathlib import Path
from typing import Any

import gymnasium as gym

from ppo_mx.config import references
from ppo_mx.config.experiment import Experiment
from ppo_mx.errors import InputError
from ppo_mx.extras import install_hint, require_extra


def make_env(experiment: Experiment, render_mode: str | None = None, **vector_request: Any) -> Any:
    """One env. Given `num_envs` and `threads`, a factory that asks for them may return a vector env instead."""
    config = experiment.config
    experiment.import_module()
    keywords = copy.deepcopy(config.env_kwargs)
    try:
        if config.env_factory is None:
            env = _make_registered(config.env, keywords | ({"render_mode": render_mode} if render_mode else {}))
        else:
            offered = {"config": config, "render_mode": render_mode, "num_envs": None, "threads": 1, **vector_request}
            env = references.call_by_name(config.env_factory, offered, **keywords)
    except gym.error.DependencyNotInstalled as error:
        missing = str(error).split(",")[0]
        raise InputError(f"env {config.env} cannot be made: {missing}. {install_hint('all')}") from None
    if not isinstance(env, (gym.Env, gym.vector.VectorEnv) if vector_request else gym.Env):
        raise InputError(f"env_factory must return a gymnasium.Env, but returned {env!r}.")
    for wrapper in config.env_wrappers:
        env = references.call_by_name(wrapper, {"config": config}, env)
        if not isinstance(env, gym.Env):
            raise InputError(f"The wrapper {references.display_name(wrapper)} must return an env, not {env!r}.")
    return env


def _make_registered(env_id: str, keywords: dict[str, Any]) -> gym.Env[Any, Any]:
    module, _, name = env_id.rpartition(":")
    if module and not re.fullmatch(r"(?!.*\.py$)\w+(\.\w+)*", module):
        raise InputError(
            f"env {env_id!r} must name a module, not a path. In the file's folder, use --env {Path(module).stem}:{name}"
        )
    if module:
        references.import_module(module, f"env {env_id}")
    if name not in gym.registry:
        import ale_py  # noqa: F401  (registers the Atari ids)

        name = next((known for known in gym.registry if known.lower() == name.lower()), name)
    try:
        # The checker's warnings would only repeat the faults that we report.
        return gym.make(name, **{"disable_env_checker": True} | keywords)
    except gym.error.DependencyNotInstalled:
        raise
    except TypeError as error:
        refused = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        names = [refused[1]] if refused else list(keywords) * ("takes no arguments" in str(error))
        if names and names[0] in keywords:
            fault = "does not render" if names == ["render_mode"] else "does not take env_kwargs"
            raise InputError(f"env {env_id!r} {fault}: {str(error).partition(' was raised')[0]}.") from None
        raise
    except gym.error.Error as error:
        raise InputError(f"env {env_id!r} cannot be made: {error}") from None


def layers(env: gym.Env[Any, Any]) -> list[gym.Env[Any, Any]]:
    """The env and its wrappers, innermost first."""
    return [*layers(env.env), env] if isinstance(env, gym.Wrapper) else [env]


def env_name(env: gym.Env[Any, Any]) -> str:
    return env.unwrapped.spec.id if env.unwrapped.spec else type(env.unwrapped).__name__


def make_rendering_env(experiment: Experiment) -> gym.Env[Any, Any]:
    env = make_env(experiment, "rgb_array")
    if env.render_mode != "rgb_array" or "rgb_array" not in env.metadata.get("render_modes", []):
        raise InputError(
            f"{env.unwrapped} does not render: it needs render_mode 'rgb_array', "
            "and an env factory has to take a render_mode argument."
        )
    return env


def make_watched_env(experiment: Experiment) -> gym.Env[Any, Any]:
    require_extra("video", "watch")
    if not any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")):
        raise InputError("watch needs a display, and there is none. Use `ppo-mx record` to make a video.")
    return gym.wrappers.HumanRendering(make_rendering_env(experiment))
