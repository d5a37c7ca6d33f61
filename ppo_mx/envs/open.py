"""Choosing where a set of envs runs."""

from ppo_mx.config import Config
from ppo_mx.config.experiment import Experiment
from ppo_mx.envs.in_process import open_in_process
from ppo_mx.envs.interface import EnvPlan, Envs
from ppo_mx.envs.subprocesses import SubprocessEnvs


def prefers_vector_env(config: Config) -> bool:
    """A vector env cannot be wrapped as one env is, or render, and most cannot pause the envs that are done."""
    return not (config.env_workers or config.env_wrappers or config.watch or config.paths)


def evaluates_natively(config: Config) -> bool:
    return prefers_vector_env(config) and config._has_pausable_envs()


def open_envs(experiment: Experiment, plan: EnvPlan) -> Envs:
    return (SubprocessEnvs if experiment.config.env_workers else open_in_process)(experiment, plan)
