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
from ppo_mx.config.experiment import Experiment
from ppo_mx.envs.adapters import check_result
from ppo_mx.envs.interface import EnvPlan, Envs
from ppo_mx.envs.make import all_layers, env_name, keeps_state, make_env, may_remember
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
    """None for a single env. A vector env was asked to hold 1, so any other size is the only one to be had."""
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
        vector_size = env.num_envs if isinstance(env, VectorEnv) else None
        plan = EnvPlan(range(vector_size or 1), PROBE_SEED, Stream.WEIGHTS, spaces=spaces, is_new_run=is_new_run)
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
    name = env_name(env)
    return EnvDescription(name, envs.spaces, vector_size, bool(remembering), unknown_classes, env_state, modules)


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
                f"{env_name(env)} does not follow Gymnasium's API, which is unlike Gym's: {breach}"
            ) from None
