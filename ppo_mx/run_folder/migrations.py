"""Turning what an older format holds into what today's does. No other module knows of older formats."""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

from ppo_mx.arrays import OBSERVATIONS

Tree = dict[str, Any]


def upgraded_settings(settings: Tree, version: int, read_policy: Callable[[], Tree | None]) -> Tree:
    """The content of config.json. `read_policy` gives the run's last upgraded policy, if it has one."""
    if version < 2 and (policy := read_policy()):
        settings = settings | {"picture_layout": policy["config"].get("picture_layout", "auto")}
    return _settings_of_format_2(settings) if version < 3 else settings


def upgraded_score(score: Tree, settings: Tree) -> Tree:
    """Before format 3 a score had no origin. In format 1 it named no changes, and Atari was scored on the wrappers."""
    changed = score.get("changed_settings", {"backend": "wrappers"} if "noop_max" in settings else {})
    if "origin" not in score and isinstance(changed, dict) and "env" in changed:
        changed = changed | {"env": _with_fixed_frame_skip(changed["env"])}
    return {"origin": {}} | score | {"changed_settings": changed}


def upgraded_archive(tree: Tree) -> Tree:
    """The content of a policy file or a training file."""
    is_policy = "config" in tree
    if tree["format"] < 2 and (is_policy or "envs" in tree):
        tree = _policy_of_format_1(tree) if is_policy else _training_of_format_1(tree)
    if tree["format"] < 3 and (is_policy or "envs" in tree):
        tree = _policy_of_format_2(tree) if is_policy else _training_of_format_2(tree)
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


def _with_fixed_frame_skip(env: Any) -> Any:
    return (
        re.sub(r"(?i)(?:noframeskip|deterministic)?(-v[04])$", r"NoFrameskip\1", env) if isinstance(env, str) else env
    )


def _settings_of_format_2(settings: Tree) -> Tree:
    """On Atari, no id had a frame skip of its own, and sticky actions could swallow the opening FIRE."""
    if "noop_max" not in settings:
        return settings
    return settings | {
        "env": _with_fixed_frame_skip(settings.get("env")),
        "fire_first_action": not settings.get("sticky_actions"),
    }


def _layouts_of_format_2(space: Tree, config: Tree, path: tuple[str, ...] = ()) -> dict[str, str]:
    """It took the last axis for the channels if that was the shortest, and gave a user's block no colour stack."""
    layouts: dict[str, str] = {}
    for key, part in zip(space.get("keys") or itertools.count(), space.get("parts", ()), strict=False):
        layouts |= _layouts_of_format_2(part, config, (*path, str(key)))
    if (
        space["kind"] == "Box"
        and len(shape := space["low"].shape) > 2
        and config.get("picture_layout", "auto") == "auto"
    ):
        was_flat = len(shape) == 4 and config.get("network_factory") and config.get("network") != "conv" and not path
        layouts[".".join(path)] = (
            "flat" if was_flat else "channels_last" if shape[-1] < min(shape[-3:-1]) else "channels_first"
        )
    return layouts


def _policy_of_format_2(policy: Tree) -> Tree:
    """It had one agent, and only our own distributions."""
    layouts = _layouts_of_format_2(policy["spaces"]["observation"], policy["config"])
    spaces = policy["spaces"] | {"agents": [], "global_state_size": 0, "layouts": layouts}
    return policy | {"config": _settings_of_format_2(policy["config"]), "spaces": spaces, "sampler": None}


def _training_of_format_2(training: Tree) -> Tree:
    """It had one optimiser and one state of the user's, and set no attribute of an env."""
    optimizer = training["optimizer"]
    return training | {
        "optimizers": {"": optimizer | {"attributes": {"": optimizer.get("scalars", {})}}},
        "unsaved_state": [],
        "auxiliary": [],
        "last_metrics": training["hook"]["metrics"],
        "user_states": [training["hook"]["state"]],
        "envs": [{"env_state": [], "attributes": {}, "next_attributes": {}} | env for env in training["envs"]],
    }
