"""Building the env that a config names."""

import copy
import inspect
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from ppo_mx.config import Config, references
from ppo_mx.config.experiment import Experiment
from ppo_mx.envs import engines
from ppo_mx.envs.layers import env_name, is_pettingzoo, layers
from ppo_mx.errors import InputError
from ppo_mx.extras import install_hint


def make_env(
    experiment: Experiment,
    num_envs: int = 1,
    threads: int = 1,
    prefers_vector: bool = False,
    render_mode: str | None = None,
) -> Any:
    """A Gymnasium env, a PettingZoo ParallelEnv, or a vector env that was asked to hold `num_envs`."""
    config = experiment.config
    experiment.import_module()
    keywords, rendering = copy.deepcopy(config.env_kwargs), {"render_mode": render_mode} if render_mode else {}
    try:
        if config.vector_env == "envpool":
            env = engines.make_pool(
                config.env, {"num_threads": threads} | keywords | rendering | {"num_envs": num_envs}
            )
        elif config.env_factory is None:
            env = _make_registered(config.env, keywords | rendering, num_envs if config.vector_env != "none" else None)
        else:
            offered = {"config": config, "render_mode": render_mode, "num_envs": num_envs, "threads": threads}
            env = _call_factory(config.env_factory, offered, keywords, prefers_vector)
    except gym.error.DependencyNotInstalled as error:
        missing = str(error).split(",")[0]
        raise InputError(f"env {config.env} cannot be made: {missing}. {install_hint('all')}") from None
    return _wrapped(_checked(engines.adapted(env) if isinstance(env, VectorEnv) else env, "env_factory"), config)


def _call_factory(factory: Any, offered: dict[str, Any], keywords: dict[str, Any], prefers_vector: bool) -> Any:
    parameters = inspect.signature(references.resolve(factory)).parameters
    if offered["render_mode"] and any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
        keywords = keywords | {"render_mode": offered["render_mode"]}
    with engines.keeping_raw_atari_rewards():
        if "num_envs" in parameters and not prefers_vector:
            with suppress(TypeError, AssertionError):  # It builds only vector envs.
                return references.call_by_name(factory, offered | {"num_envs": None}, **keywords)
        return references.call_by_name(factory, offered, **keywords)


def _checked(env: Any, source: str) -> Any:
    if is_pettingzoo(env, "AECEnv"):
        raise InputError(
            f"{source} returned a turn-based env, and all agents must act at once. Return its parallel_env(), "
            "or pettingzoo.utils.turn_based_aec_to_parallel(env) with action_masks."
        )
    if not (isinstance(env, gym.Env | VectorEnv) or is_pettingzoo(env)):
        raise InputError(f"{source} must return a gymnasium.Env, a VectorEnv or a ParallelEnv, not {env!r}.")
    return env


def _wrapped(env: Any, config: Config) -> Any:
    for wrapper in config.env_wrappers:
        kind, name = references.resolve(wrapper), references.display_name(wrapper)
        kind = getattr(kind, "func", kind)
        if isinstance(kind, type) and issubclass(kind, gym.Wrapper) and not isinstance(env, gym.Env):
            raise InputError(f"The wrapper {name} is for a single Gymnasium env, and this is a {type(env).__name__}.")
        env = _checked(references.call_by_name(wrapper, {"config": config}, env), f"The wrapper {name}")
    return env


def _make_registered(env_id: str, keywords: dict[str, Any], num_envs: int | None) -> Any:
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
        if num_envs is None:  # The checker's warnings would only repeat the faults that we report.
            return gym.make(name, **{"disable_env_checker": True} | keywords)
        if gym.spec(name).vector_entry_point is None:
            raise InputError(f"env {env_id!r} has no vector entry point. Use --vector-env none, or envpool.")
        with engines.keeping_raw_atari_rewards():
            return gym.make_vec(name, num_envs, "vector_entry_point", **keywords)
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


def make_rendering_env(experiment: Experiment) -> Any:
    env = make_env(experiment, render_mode="rgb_array")
    modes = {getattr(layer, "render_mode", None) for layer in layers(env)}
    if "rgb_array" not in modes or "rgb_array" not in env.metadata.get("render_modes", []):
        raise InputError(
            f"{env_name(env)} does not render: it needs render_mode 'rgb_array', "
            "and an env factory has to take a render_mode argument."
        )
    return env
