"""Choosing where a set of envs runs."""

from gymnasium.vector import VectorEnv

from ppo_mx.config.experiment import Recipe
from ppo_mx.envs.interface import EnvPlan, Envs
from ppo_mx.envs.local import LocalEnvs
from ppo_mx.envs.make import make_env
from ppo_mx.envs.native import NativeEnvs
from ppo_mx.envs.subprocesses import WorkerEnvs


def open_envs(recipe: Recipe, plan: EnvPlan) -> Envs:
    config = recipe.config
    if config.env_workers:
        return WorkerEnvs(recipe, plan)
    # A native vector env can neither render, nor cut whole episodes and pause the envs that are done.
    if config.watch or plan.max_steps:
        return LocalEnvs(recipe, plan)
    env = make_env(recipe, num_envs=len(plan.indices), threads=plan.threads)
    return NativeEnvs(env, config, plan) if isinstance(env, VectorEnv) else LocalEnvs(recipe, plan, env)
