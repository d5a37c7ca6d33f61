"""Choosing where a set of envs runs."""

from gymnasium.vector import VectorEnv

from ppo_mx.config import Config
from ppo_mx.config.experiment import Experiment
from ppo_mx.envs.interface import EnvPlan, Envs
from ppo_mx.envs.local import LocalEnvs
from ppo_mx.envs.make import make_env, make_watched_env
from ppo_mx.envs.native import NativeEnvs, is_pausable
from ppo_mx.envs.subprocesses import SubprocessEnvs
from ppo_mx.seeds import Stream


def allows_vector_env(config: Config) -> bool:
    """A vector env cannot be wrapped as one env is, or render, and most cannot pause the envs that are done."""
    return not (config.env_workers or config.env_wrappers or config.watch or config.paths)


def evaluates_natively(config: Config) -> bool:
    return allows_vector_env(config) and config._has_pausable_envs()


def open_envs(experiment: Experiment, plan: EnvPlan) -> Envs:
    config, is_training = experiment.config, plan.stream == Stream.TRAINING
    if config.env_workers:
        return SubprocessEnvs(experiment, plan)
    if is_training and config.watch and 0 in plan.indices:
        first = make_watched_env(experiment)
    elif allows_vector_env(config) if is_training else evaluates_natively(config):
        first = make_env(experiment, num_envs=len(plan.indices), threads=plan.threads)
    else:
        first = make_env(experiment)
    if isinstance(first, VectorEnv):
        if is_training or is_pausable(first):
            return NativeEnvs(first, config, plan)
        first.close()
        first = make_env(experiment)
    return LocalEnvs([first, *(make_env(experiment) for _ in plan.indices[1:])], config, plan)
