"""Making the env that a config names, and looking into its wrappers.

An env is a Gymnasium env, a vector of those, or a PettingZoo ParallelEnv. Its *layers* are the env and its wrappers.
"""

import copy
import functools
import inspect
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorRewardWrapper, VectorWrapper

from ppo_mx.config import Config, references
from ppo_mx.config.experiment import Experiment
from ppo_mx.errors import InputError, install_hint, require_extra, suggest

FORGETFUL_PACKAGES = ("gymnasium", "ale_py", "ppo_mx", "pettingzoo", "mpe2")
"""Their envs begin each episode from its seed alone."""
NORMALIZERS = {
    "obs_rms": ("NormalizeObservation", "--normalize-observations"),
    "return_rms": ("NormalizeReward", "--scale-rewards"),
}
"""Gymnasium's wrappers whose statistics a run cannot save, by an attribute of theirs, and the flags to use instead."""
LIFE_ADVICE = "ends an episode at each lost life, which hides the game's score. Turn it off, or use the atari preset."
NO_POOL_TIME_LIMIT = 2**31 - 1

_is_in_factory = ContextVar("is_in_factory", default=False)


# Making an env


def make_env(
    experiment: Experiment,
    num_envs: int = 1,
    threads: int = 1,
    prefers_vector: bool = False,
    render_mode: str | None = None,
) -> Any:
    """Return a Gymnasium env, a ParallelEnv, or a vector env that was asked to hold `num_envs`, in its wrappers."""
    config = experiment.config
    experiment.import_module()
    keywords = copy.deepcopy(config.env_kwargs)
    if render_mode and config.env_factory is None:
        keywords["render_mode"] = render_mode
    try:
        if config.vector_env == "envpool":
            env = _make_pool(config.env, {"num_threads": threads} | keywords | {"num_envs": num_envs})
        elif config.vector_env == "gymnasium":
            env = _make_registered(config.env, keywords, num_envs)
        elif config.env_factory is None:
            env = _make_registered(config.env, keywords, num_envs=None)
        else:
            offered = {"config": config, "render_mode": render_mode, "num_envs": num_envs, "threads": threads}
            env = _call_factory(config.env_factory, offered, keywords, prefers_vector)
    except gym.error.DependencyNotInstalled as error:
        missing = str(error).split(",")[0]
        raise InputError(f"env {config.env} cannot be made: {missing}. {install_hint('all')}") from None
    if isinstance(env, VectorEnv):
        env = _with_standard_contract(env)
    _check_env_type(env, "env_factory")
    return add_wrappers(env, config)


def make_rendering_env(experiment: Experiment) -> Any:
    """Return an env whose `render()` gives images."""
    env = make_env(experiment, render_mode="rgb_array")
    modes = {getattr(layer, "render_mode", None) for layer in layers(env)}
    if "rgb_array" not in modes or "rgb_array" not in env.metadata.get("render_modes", []):
        raise InputError(
            f"{env_name(env)} does not render: it needs render_mode 'rgb_array', "
            "and an env factory has to take a render_mode argument."
        )
    return env


def _call_factory(factory: Any, offered: dict[str, Any], keywords: dict[str, Any], prefers_vector: bool) -> Any:
    """Call the user's factory with the keywords, and with those of the offered arguments that it names."""
    parameters = inspect.signature(references.resolve(factory)).parameters
    takes_any_keyword = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    if offered["render_mode"] and takes_any_keyword:
        keywords = keywords | {"render_mode": offered["render_mode"]}
    token = _is_in_factory.set(True)
    try:
        with _keeping_ale_scores():
            if "num_envs" in parameters and not prefers_vector:
                with suppress(TypeError, AssertionError):  # It builds only vector envs.
                    return references.call_by_name(factory, offered | {"num_envs": None}, **keywords)
            return references.call_by_name(factory, offered, **keywords)
    finally:
        _is_in_factory.reset(token)


def _make_registered(env_id: str, keywords: dict[str, Any], num_envs: int | None) -> Any:
    """Make an env from Gymnasium's registry: a single one, or a vector of `num_envs` from its vector entry point."""
    name = _registered_name(env_id)
    try:
        if num_envs is None:
            # The checker's warnings would only repeat the errors that we report.
            return gym.make(name, **{"disable_env_checker": True} | keywords)
        if gym.spec(name).vector_entry_point is None:
            raise InputError(f"env {env_id!r} has no vector entry point. Use --vector-env none, or envpool.")
        with _keeping_ale_scores():
            return gym.make_vec(name, num_envs, "vector_entry_point", **keywords)
    except gym.error.DependencyNotInstalled:
        raise
    except TypeError as error:
        _explain_refused_keywords(env_id, keywords, error)
        raise
    except gym.error.Error as error:
        raise InputError(f"env {env_id!r} cannot be made: {error}") from None


def _registered_name(env_id: str) -> str:
    """Import the module that an id names, and return the rest of the id as the registry spells it."""
    module, _, name = env_id.rpartition(":")
    if module:
        if module.endswith(".py") or not re.fullmatch(r"\w+(\.\w+)*", module):
            raise InputError(
                f"env {env_id!r} must name a module, not a path. "
                f"In the file's folder, use --env {Path(module).stem}:{name}"
            )
        references.import_module(module, f"env {env_id}")
    if name in gym.registry:
        return name
    import ale_py  # noqa: F401  (It registers its ids.)

    for known in gym.registry:
        if known.lower() == name.lower():
            return known
    return name


def _explain_refused_keywords(env_id: str, keywords: dict[str, Any], error: TypeError) -> None:
    """Raise an InputError if the TypeError says that the env does not take one of these keywords."""
    message = str(error)
    unexpected = re.search(r"unexpected keyword argument '(\w+)'", message)
    if unexpected and unexpected[1] in keywords:
        refused = [unexpected[1]]
    elif keywords and "takes no arguments" in message:
        refused = list(keywords)
    else:
        return
    cause = message.partition(" was raised")[0]
    if refused == ["render_mode"]:
        raise InputError(f"env {env_id!r} does not render: {cause}.") from None
    raise InputError(f"env {env_id!r} does not take env_kwargs: {cause}.") from None


def _check_env_type(env: Any, source: str) -> None:
    if is_pettingzoo(env, "AECEnv"):
        raise InputError(
            f"{source} returned a turn-based env, and all agents must act at once. "
            "Return its parallel_env(), if it has one. Games in which agents take turns are not supported."
        )
    if not (isinstance(env, gym.Env | VectorEnv) or is_pettingzoo(env)):
        raise InputError(f"{source} must return a gymnasium.Env, a VectorEnv or a ParallelEnv, not {env!r}.")
    if is_pettingzoo(env) and not getattr(env, "possible_agents", None):
        raise InputError(f"{source} returned a ParallelEnv with no possible_agents. List every agent that may appear.")


def add_wrappers(env: Any, config: Config) -> Any:
    """Return the env inside the config's `env_wrappers`. A factory may call this, for those who call it directly."""
    if _is_in_factory.get():  # They go around whatever the factory returns.
        return env
    for wrapper in config.env_wrappers:
        name = references.display_name(wrapper)
        function = references.resolve(wrapper)
        function = getattr(function, "func", function)  # inside a functools.partial
        if isinstance(function, type) and issubclass(function, gym.Wrapper) and not isinstance(env, gym.Env):
            raise InputError(f"The wrapper {name} is for a single Gymnasium env, and this is a {type(env).__name__}.")
        env = references.call_by_name(wrapper, {"config": config}, env)
        _check_env_type(env, f"The wrapper {name}")
    return env


# EnvPool and ale-py's vector env


def _with_standard_contract(env: VectorEnv) -> VectorEnv:
    """Make EnvPool and ale-py's vector env behave as any other vector env, inside whatever wrappers they have."""
    innermost, *wrappers = layers(env)
    if hasattr(innermost, "all_env_ids"):
        innermost = _Pool(innermost, type(innermost).__name__.removesuffix("GymnasiumEnvPool"))
    elif type(innermost).__module__ == "ale_py.vector_env" and not hasattr(innermost, "was_to_clip_rewards"):
        raise InputError(
            "Build the AtariVectorEnv inside env_factory. One that was built earlier may hide the raw score."
        )
    elif getattr(innermost, "was_to_clip_rewards", False):
        innermost = _ClipLearnerRewards(innermost)
    if not wrappers:
        return innermost
    wrappers[0].env = innermost
    return env


def _make_pool(env_id: str, keywords: dict[str, Any]) -> VectorEnv:
    require_extra("envpool", "vector_env envpool")
    import envpool

    known = envpool.list_all_envs()
    if env_id not in known:
        raise InputError(f"EnvPool has no env {env_id!r}.{suggest(env_id, known)} Or use --vector-env none.")
    try:
        return _Pool(envpool.make(env_id, "gymnasium", **keywords), env_id)
    except TypeError as error:
        raise InputError(f"EnvPool's {env_id} does not take these env_kwargs: {error}.") from None


class _Pool(VectorEnv):
    """An EnvPool env that obeys the seed of a reset. EnvPool takes a seed only when it is built, so we rebuild it."""

    def __init__(self, pool: Any, name: str) -> None:
        options = pool.config
        for option in ("reward_clip", "episodic_life"):
            if options.get(option):
                raise InputError(f"EnvPool's {option} hides the raw score. Turn it off, or use the atari preset.")
        if pool.is_async or options["max_num_players"] > 1:
            raise InputError("An EnvPool env must have one player, and a batch_size that equals num_envs.")
        self._pool = pool
        self.num_envs = pool.num_envs
        self.render_mode = pool.render_mode
        self.time_limit = 0
        if options["max_episode_steps"] != NO_POOL_TIME_LIMIT:
            self.time_limit = options["max_episode_steps"]
        self.metadata = pool.metadata | {"name": name, "is_mujoco": "xml_file" in options}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It rounds its own bounds, and says so.
            self.single_observation_space = pool.observation_space
            self.single_action_space = pool.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self._rebuild(seed)
        return self._pool.reset(options=options)

    def _rebuild(self, seed: int) -> None:
        old = self._pool
        spec = type(old.spec)(old.spec.config._replace(seed=seed, env_seed=[]))
        self._pool = type(old)(spec)
        for name, value in vars(old).items():
            if name.startswith(("_render_", "_gym_")):  # envpool.make sets these after it has built the pool.
                vars(self._pool)[name] = value

    def step(self, actions: Any) -> Any:
        return self._pool.step(actions)

    def render(self) -> Any:
        return self._pool.render()

    def close_extras(self, **kwargs: Any) -> None:
        self._pool.close()


class _ClipLearnerRewards(VectorWrapper):
    """Give the learner each reward's sign, and leave the score raw."""

    def step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        return observations, rewards, terminated, truncated, info | {"learner_reward": np.sign(rewards)}


@contextmanager
def _keeping_ale_scores() -> Iterator[None]:
    """Build ale-py's vector envs without the options that lose a game's score. Reward clipping is on by default."""
    from ale_py.vector_env import AtariVectorEnv

    build = AtariVectorEnv.__init__

    @functools.wraps(build)
    def build_unclipped(env: Any, *arguments: Any, reward_clipping: bool = True, **options: Any) -> None:
        for option in ("episodic_life", "life_loss_info"):
            if options.get(option):
                raise InputError(f"ale-py's {option} {LIFE_ADVICE}")
        build(env, *arguments, reward_clipping=False, **options)
        env.was_to_clip_rewards = reward_clipping

    AtariVectorEnv.__init__ = build_unclipped  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        AtariVectorEnv.__init__ = build  # type: ignore[method-assign]


# Looking into an env


def is_pettingzoo(env: Any, class_name: str = "ParallelEnv") -> bool:
    """Return whether the env is of this class of PettingZoo's, without importing PettingZoo."""
    if "pettingzoo" not in sys.modules:
        return False
    return isinstance(env, getattr(sys.modules["pettingzoo"], class_name))


def layers(env: Any) -> list[Any]:
    """Return the env and its wrappers, innermost first."""
    if isinstance(env, gym.Wrapper | VectorWrapper):
        return [*layers(env.env), env]
    if isinstance(env, gym.Env | VectorEnv):
        return [env]
    for attribute in ("env", "aec_env"):
        inner = vars(env).get(attribute)
        if is_pettingzoo(inner) or is_pettingzoo(inner, "AECEnv"):
            return [*layers(inner), env]
    return [env]


def all_layers(env: Any) -> list[Any]:
    """Return the layers, and before them those of the first env inside a SyncVectorEnv."""
    outer = layers(env)
    if isinstance(outer[0], SyncVectorEnv):
        return layers(outer[0].envs[0]) + outer
    return outer


def env_name(env: Any) -> str:
    """Return the env's id, or else the name in its metadata, or else that of its class."""
    innermost = all_layers(env)[0]
    env_id = getattr(getattr(innermost, "spec", None), "id", None)
    return env_id or getattr(innermost, "metadata", {}).get("name") or type(innermost).__name__


def time_limit(env: Any) -> int:
    """Return the longest time limit that the env and its wrappers declare, or 0 if there is none."""
    limits = [0]
    for layer in all_layers(env):
        if isinstance(layer, gym.wrappers.TimeLimit):
            limits.append(layer._max_episode_steps)
        elif isinstance(layer, _Pool):
            limits.append(layer.time_limit)
        elif isinstance(layer, VectorEnv):
            limits.append(getattr(layer.spec, "max_episode_steps", None) or 0)
    spec = getattr(all_layers(env)[0], "spec", None)
    limits.append(getattr(spec, "kwargs", {}).get("max_num_frames_per_episode") or 0)  # ale-py's, in frames
    return max(limits)


def keeps_state(layer: Any) -> bool:
    """Return whether the layer can save and load what it keeps between episodes."""
    return hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")


def may_remember(layer: Any, config: Config) -> bool:
    """Return whether one episode may depend on those before it, because of this layer."""
    package = type(layer).__module__.partition(".")[0]
    if package not in FORGETFUL_PACKAGES and package != config._suite.name:
        return True
    return isinstance(layer, AsyncVectorEnv) or any(attribute in vars(layer) for attribute in NORMALIZERS)


def refuse_misleading_wrappers(env: Any) -> None:
    """Raise an InputError for a wrapper that the saved policy would lack, hides the score, or ignores actions."""
    for attribute, (name, flag) in NORMALIZERS.items():
        classes = (getattr(gym.wrappers, name), getattr(gym.wrappers.vector, name))
        is_in_subprocess = any(_call_subprocesses(env, "has_wrapper_attr", attribute))
        if is_in_subprocess or any(type(layer) in classes for layer in all_layers(env)):
            raise InputError(f"{name} keeps statistics that a run cannot save. Use {flag} in its place.")
    life_signals = []
    if all(_call_subprocesses(env, "has_wrapper_attr", "terminal_on_life_loss")):
        life_signals = _call_subprocesses(env, "terminal_on_life_loss")
    for layer in all_layers(env):
        if isinstance(layer, gym.wrappers.AtariPreprocessing):
            life_signals.append(layer.terminal_on_life_loss)
    if any(life_signals):
        raise InputError(f"AtariPreprocessing's terminal_on_life_loss {LIFE_ADVICE}")
    for layer in layers(env):
        if type(layer).__name__ == "turn_based_aec_to_parallel_wrapper":
            raise InputError(
                "turn_based_aec_to_parallel ignores all actions but one, and all agents must act at once. "
                "Games in which agents take turns are not supported."
            )
        if isinstance(layer, VectorRewardWrapper):
            raise InputError(
                f'{type(layer).__name__} hides the raw score. Put the changed reward in info["learner_reward"], '
                "or change it in a rollout_hook."
            )


def _call_subprocesses(env: Any, name: str, *arguments: Any) -> list[Any]:
    """Call a method, or get an attribute, of each env inside an AsyncVectorEnv. Other envs give an empty list."""
    innermost = layers(env)[0]
    if isinstance(innermost, AsyncVectorEnv):
        return list(innermost.call(name, *arguments))
    return []
