"""Trying out an env before a run begins: what it is, and whether its first steps keep Gymnasium's contract."""

import traceback
import warnings
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import passive_env_checker

from ppo_mx.arrays import MASKS
from ppo_mx.config.experiment import Experiment
from ppo_mx.envs.interface import EnvPlan
from ppo_mx.envs.local import LocalEnvs, check_result, keeps_state
from ppo_mx.envs.make import env_name, layers, make_env
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError, RunError
from ppo_mx.seeds import Stream

TRIAL_STEPS = 3
# Their statistics would be missing from the saved policy, or from the scores.
NORMALIZERS = {"NormalizeObservation": "--normalize-observations", "NormalizeReward": "--scale-rewards"}
FORGETFUL_PACKAGES = ("gymnasium", "ale_py", "atari")


@dataclass(frozen=True)
class EnvDescription:
    name: str
    spaces: Spaces
    classes: list[type]
    """Of the env and its wrappers."""
    unknown_classes: list[str]
    """Those that may keep state between episodes which we cannot save."""
    env_state: list[Any]


def probe_env(experiment: Experiment, is_new_run: bool = True) -> EnvDescription:
    """A new run's experiment also learns which of the user's files it needs."""
    config = experiment.config
    with closing(make_env(experiment)) as env:
        unsaved = [type(layer) for layer in layers(env) if not keeps_state(layer)]
        normalizers = [kind for kind in unsaved if kind in (getattr(gym.wrappers, name) for name in NORMALIZERS)]
        if normalizers and is_new_run:
            name = normalizers[0].__name__
            raise InputError(f"{name} keeps statistics that a run cannot save. Use {NORMALIZERS[name]} in its place.")
        envs = LocalEnvs([env], config, EnvPlan(range(1), config.seed, Stream.WEIGHTS))
        try:
            _take_first_steps(envs)
        except (InputError, RunError):
            raise
        except (TypeError, ValueError, AssertionError):
            _explain_breach(env)
            raise
        classes, env_state = [type(layer) for layer in layers(env)], envs.state()[0]["env_state"]
    if is_new_run:
        experiment.gather_code(classes)
    unknown = [
        kind for kind in unsaved if kind in normalizers or kind.__module__.split(".")[0] not in FORGETFUL_PACKAGES
    ]
    return EnvDescription(env_name(env), envs.spaces, classes, [kind.__name__ for kind in unknown], env_state)


def _take_first_steps(envs: LocalEnvs) -> None:
    observations, actions = envs.reset(), envs.spaces.actions
    for _ in range(TRIAL_STEPS):
        if envs.spaces.find_fault(observations):
            return  # Training names that fault, with its env and step.
        sample = np.zeros((1, actions.width), np.float32)
        if MASKS in observations:
            options = np.split(observations[MASKS][0], np.cumsum(actions.sizes)[:-1])
            sample[0, : len(options)] = [legal.argmax() for legal in options]
        observations = envs.step(sample, [0]).observations


def _explain_breach(env: gym.Env[Any, Any]) -> None:
    """A wrapper trips over a wrong result before we see it, so Gymnasium's checker gets the bare env."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            passive_env_checker.env_reset_passive_checker(env.unwrapped, seed=0)
            check_result(env, "step", env.unwrapped.step(env.unwrapped.action_space.sample()))
    except Exception as breach:
        frames = [frame.filename for frame in traceback.extract_tb(breach.__traceback__)]
        if isinstance(breach, InputError) or frames[-1] == passive_env_checker.__file__:
            raise InputError(
                f"{env_name(env)} does not follow Gymnasium's API, which is unlike Gym's: {breach}"
            ) from None
