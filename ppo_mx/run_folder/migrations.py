"""Turning what an older format holds into what today's does. No other module knows of older formats."""

from collections.abc import Callable, Mapping
from typing import Any

from ppo_mx.arrays import OBSERVATIONS

Tree = dict[str, Any]


def upgraded_settings(settings: Tree, version: int, read_policy: Callable[[], Tree | None]) -> Tree:
    """The content of config.json. `read_policy` gives the run's last upgraded policy, if it has one."""
    if version < 2 and (policy := read_policy()):
        settings = settings | {"picture_layout": policy["config"].get("picture_layout", "auto")}
    return settings


def upgraded_archive(tree: Tree) -> Tree:
    """The content of a policy file or a training file."""
    is_policy = "config" in tree
    if tree["format"] < 2 and (is_policy or "envs" in tree):
        tree = _policy_of_format_1(tree) if is_policy else _training_of_format_1(tree)
    if tree["format"] < 3 and (is_policy or "envs" in tree):
        tree = tree | {"sampler": None} if is_policy else _training_of_format_2(tree)
    return tree


def _policy_of_format_1(policy: Tree) -> Tree:
    """It made one vector of a nested observation, and of a Box with four axes. It held no graph."""
    space = policy["spaces"]["observation"]
    was_flat = "parts" in space or (space["kind"] == "Box" and space["low"].ndim == 4)
    layout = {"picture_layout": "flat"} if was_flat else {}
    return policy | {"config": policy["config"] | layout, "graph": None, "env_state": []}


def _training_of_format_1(training: Tree) -> Tree:
    def upgraded_env(env: Mapping[str, Any]) -> Tree:
        observation = {"observation": {OBSERVATIONS: env["observation"]}} if "observation" in env else {}
        return {**env, **observation, "env_state": [], "learner_rewards": None}

    return training | {
        "optimizer": training["adam"],
        "hook": {"state": {}, "metrics": {}},
        "tally": training["tally"] | {"infos": {}},
        "envs": list(map(upgraded_env, training["envs"])),
    }


def _training_of_format_2(training: Tree) -> Tree:
    """It had one optimiser and one state of the user's, and set no attribute of an env."""
    optimizer = training["optimizer"]
    return training | {
        "optimizers": {"": optimizer | {"attributes": {"": optimizer.get("scalars", {})}}},
        "last_metrics": training["hook"]["metrics"],
        "user_states": [training["hook"]["state"]],
        "envs": [{"env_state": [], "attributes": {}, "next_attributes": {}} | env for env in training["envs"]],
    }
