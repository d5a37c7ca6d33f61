"""Trying out an env before a run begins: what it is, and whether its first steps keep Gymnasium's contract."""

import traceback
import warnings
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.utils import passive_env_checker
from gymnasium.vector import VectorEnv

from ppo_mx.arrays import MASKS
from ppo_mx.config import data_files
from ppo_mx.config.experiment import Experiment
from ppo_mx.config.user_code import is_installed
from ppo_mx.envs.in_process import open_in_process
from ppo_mx.envs.interface import EnvPlan, Envs
from ppo_mx.envs.layers import all_layers, env_name, keeps_state, may_remember
from ppo_mx.envs.make import make_env
from ppo_mx.envs.player import check_result
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError, RunError
from ppo_mx.seeds import Stream

TRIAL_STEPS = 3


@dataclass(frozen=True)
class EnvDescription:
    name: str
    spaces: Spaces
    vector_size: int | None
    """None for a single env. A vector env was asked to hold 1, so any other size is the only one to be had."""
    may_remember: bool
    """Whether an episode may depend on those before it."""
    unknown_classes: list[str]
    """Those that may keep state between episodes which we cannot save."""
    env_state: list[Any]
    data: dict[str, str]
    """The digests of the files that it reads."""


def probe_env(
    experiment: Experiment, spaces: Spaces | None = None, share_on_host: float | None = None, is_new_run: bool = True
) -> EnvDescription:
    """It must fit `spaces`. Given a share of the envs, a rollout must fit in memory.

    A new run's experiment also learns which of the user's files it needs.
    """
    config, opened = experiment.config, dict[str, bool]()
    is_stock = config.env_factory in (None, "atari:make_env") and ":" not in config.env and not config.env_wrappers
    with nullcontext() if is_stock else data_files.watching(opened, is_installed), closing(make_env(experiment)) as env:
        size = env.num_envs if isinstance(env, VectorEnv) else None
        plan = EnvPlan(range(size or 1), config.seed, Stream.WEIGHTS, spaces=spaces, is_new_run=is_new_run)
        envs = open_in_process(experiment, plan, env)
        if share_on_host:
            envs.spaces.refuse_oversized_rollout(config, share_on_host)
        try:
            _take_first_steps(envs)
        except (InputError, RunError):
            raise
        except (TypeError, ValueError, AssertionError):
            if isinstance(env, gym.Env):
                _explain_breach(env)
            raise
        layers, env_state = all_layers(env), envs.state()[0]["env_state"]
    if is_new_run:
        experiment.gather_code(map(type, layers))
    data = experiment.code.data_digests(
        opened, [value for value in config.env_kwargs.values() if isinstance(value, str)]
    )
    remembering = [layer for layer in layers if may_remember(layer)]
    unknown = [type(layer).__name__ for layer in remembering if not keeps_state(layer)]
    return EnvDescription(env_name(env), envs.spaces, size, bool(remembering), unknown, env_state, data)


def _take_first_steps(envs: Envs) -> None:
    observations, spaces, count = envs.reset(), envs.spaces, len(envs.indices)
    for _ in range(TRIAL_STEPS):
        if spaces.find_error(observations):
            return  # Training names that fault, with its env and step.
        samples = spaces.actions.first_legal(count * spaces.rows_per_env, observations.get(MASKS))
        observations = envs.step(samples, range(count)).observations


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
