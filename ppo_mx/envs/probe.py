"""Trying out an env before a run begins: what it is, and whether its first steps keep Gymnasium's contract."""

import traceback
import warnings
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.utils import passive_env_checker
from gymnasium.vector import VectorEnv

from ppo_mx.arrays import MASKS
from ppo_mx.config import Config, references
from ppo_mx.config.experiment import Experiment
from ppo_mx.envs.adapters import check_result
from ppo_mx.envs.interface import EnvPlan, Envs
from ppo_mx.envs.make import all_layers, env_name, keeps_state, make_env, may_remember, time_limit
from ppo_mx.envs.open import open_in_process
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError, RunError
from ppo_mx.seeds import Stream

PROBE_STEPS = 3
PROBE_SEED = 0  # The same for every run, so that all seeds open the same files.


@dataclass(frozen=True)
class EnvDescription:
    """What a probe has found out about an env."""

    name: str
    spaces: Spaces
    vector_size: int | None
    """The size of the vector env that an evaluation plays, if that is not free to choose. Its envs may differ."""
    is_vector: bool
    time_limit: int
    """The env's own, or 0 if it declares none."""
    may_remember: bool
    """Whether an episode may depend on those before it."""
    unknown_classes: list[str]
    """Those that may keep state between episodes which we cannot save."""
    env_state: list[Any]
    modules: list[str]
    """Those that define the env and then each of its wrappers."""


def probe_env(
    experiment: Experiment, spaces: Spaces | None = None, share_on_host: float | None = None, is_new_run: bool = True
) -> EnvDescription:
    """Make the env, take a few steps in it, and describe it.

    It must fit `spaces`. If this host steps the fraction `share_on_host` of the envs, their rollout must fit in memory.
    """
    with closing(make_env(experiment)) as env:
        is_vector = isinstance(env, VectorEnv)
        count = env.num_envs if is_vector else 1
        plan = EnvPlan(range(count), PROBE_SEED, Stream.WEIGHTS, spaces=spaces, is_new_run=is_new_run)
        envs = open_in_process(experiment, plan, env)
        if share_on_host:
            envs.spaces.refuse_oversized_rollout(experiment.config, share_on_host)
        try:
            _take_first_steps(envs)
        except (InputError, RunError):
            raise
        except (TypeError, ValueError, AssertionError):
            if isinstance(env, gym.Env):
                _explain_breach(env)
            raise
        layers = all_layers(env)
        env_state = envs.state()[0]["env_state"]
    remembering = [layer for layer in layers if may_remember(layer, experiment.config)]
    unknown_classes = [type(layer).__name__ for layer in remembering if not keeps_state(layer)]
    modules = [type(layer).__module__ for layer in layers]
    entry_point = getattr(getattr(layers[0], "spec", None), "entry_point", None)
    if isinstance(entry_point, str):
        modules.append(entry_point.partition(":")[0])
    elif entry_point is not None:
        modules.append(getattr(entry_point, "__module__", ""))
    return EnvDescription(
        name=env_name(env),
        spaces=envs.spaces,
        vector_size=_evaluated_size(env, experiment.config),
        is_vector=is_vector,
        time_limit=time_limit(env),
        may_remember=bool(remembering),
        unknown_classes=unknown_classes,
        env_state=env_state,
        modules=modules,
    )


def _evaluated_size(env: Any, config: Config) -> int | None:
    """Return training's size for a vector env that the user's code has made or wrapped, and otherwise None."""
    if not isinstance(env, VectorEnv) or not (config.env_factory or config.env_wrappers):
        return None
    is_resizable = config.env_factory is None or "num_envs" in references.parameter_names(config.env_factory)
    if is_resizable and env.num_envs == 1:  # as it was asked
        return config.num_envs
    return env.num_envs


def _take_first_steps(envs: Envs) -> None:
    spaces = envs.spaces
    count = len(envs.indices)
    observations = envs.reset()
    for _ in range(PROBE_STEPS):
        if spaces.find_error(observations):
            return  # Training names that error, with its env and step.
        samples = spaces.actions.first_legal(count * spaces.rows_per_env, observations.get(MASKS))
        observations = envs.step(samples, range(count)).observations


def _explain_breach(env: gym.Env[Any, Any]) -> None:
    """Run Gymnasium's checker on the bare env, since a wrapper trips over a wrong result before we see it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            passive_env_checker.env_reset_passive_checker(env.unwrapped, seed=0)
            check_result(env, "step", env.unwrapped.step(env.unwrapped.action_space.sample()))
    except Exception as breach:
        raising_file = traceback.extract_tb(breach.__traceback__)[-1].filename
        if isinstance(breach, InputError) or raising_file == passive_env_checker.__file__:
            raise InputError(
                f"{env_name(env)} does not follow Gymnasium's API, which differs from Gym's: {breach}"
            ) from None
