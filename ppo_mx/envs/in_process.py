"""Making a set of envs in this process, whatever their kind."""

import os
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from ppo_mx.config.experiment import Experiment
from ppo_mx.envs.interface import EnvPlan, Envs
from ppo_mx.envs.layers import is_pettingzoo, refuse_hidden_statistics
from ppo_mx.envs.local import LocalEnvs
from ppo_mx.envs.make import make_env, make_rendering_env
from ppo_mx.envs.native import NativeEnvs, is_pausable
from ppo_mx.envs.teams import TeamEnvs
from ppo_mx.envs.vector import VectorEnvs
from ppo_mx.errors import InputError
from ppo_mx.extras import require_extra
from ppo_mx.seeds import Stream


def open_in_process(experiment: Experiment, plan: EnvPlan, first: Any = None) -> Envs:
    """`first` is an env that has been made already."""
    config = experiment.config
    if first is None and config.watch and plan.stream == Stream.TRAINING and 0 in plan.indices:
        first = _watched_env(experiment)
    elif first is None:
        first = make_env(experiment, len(plan.indices), plan.threads, plan.prefers_vector)
    if plan.is_new_run:
        refuse_hidden_statistics(first)
    if isinstance(first, VectorEnv):
        return (NativeEnvs if is_pausable(first) else VectorEnvs)(first, config, plan)
    envs = [first, *(make_env(experiment) for _ in plan.indices[1:])]
    return (TeamEnvs if is_pettingzoo(first) else LocalEnvs)(envs, config, plan)


def _watched_env(experiment: Experiment) -> Any:
    require_extra("video", "watch")
    if not any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")):
        raise InputError("watch needs a display, and there is none. Use `ppo-mx record` to make a video.")
    if not isinstance(env := make_rendering_env(experiment), gym.Env):
        raise InputError("watch needs a single Gymnasium env. Use `ppo-mx record` to make a video.")
    return gym.wrappers.HumanRendering(env)
