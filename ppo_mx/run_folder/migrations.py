"""Turning what an older format holds into what today's does. No other module knows of older formats."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ppo_mx.arrays import OBSERVATIONS
from ppo_mx.config.syntax import source_digest
from ppo_mx.errors import InputError
from ppo_mx.run_folder.record import DATA_IN_SETTING, UNKNOWN, record_from_settings

FORMAT = 4

Tree = dict[str, Any]


# config.json


def upgraded_settings(settings: Tree, version: int, checkpoints: Any) -> Tree:
    """Upgrade the content of config.json. `checkpoints` are the run's."""
    if version < 2 and checkpoints.steps():  # Only the policy's spaces tell how format 1 read its observations.
        (policy,) = checkpoints.read_first_whole(checkpoints.steps()[::-1], ("policy.safetensors",))
        settings = settings | {"picture_layout": policy["config"].get("picture_layout", "auto")}
    if version < 3:
        settings = _settings_of_format_2(settings)
    if version < 4:
        settings = _settings_of_format_3(settings)
    return settings


def _is_atari(settings: Tree) -> bool:
    return settings.keys() >= {"noop_max", "fire_on_reset", "terminal_on_life_loss"}


def _settings_of_format_2(settings: Tree) -> Tree:
    """Keep what Atari did in format 2: no id had a frame skip, and sticky actions could swallow the first FIRE."""
    if "noop_max" not in settings:
        return settings
    return settings | {
        "env": _with_fixed_frame_skip(settings.get("env")),
        "fire_first_action": not settings.get("sticky_actions"),
    }


def _with_fixed_frame_skip(env: Any) -> Any:
    if not isinstance(env, str):
        return env
    return re.sub(r"(?i)(?:noframeskip|deterministic)?(-v[04])$", r"NoFrameskip\1", env)


def _settings_of_format_3(settings: Tree) -> Tree:
    """Add the suite, which format 3 did not name."""
    return settings | {"suite": "atari" if _is_atari(settings) else ""}


# run.json


def upgraded_record(data: Tree, settings: Tree, folder: Any) -> Tree:
    """Upgrade the content of run.json. `folder` is the RunFolder, and `settings` are its own.

    Before format 4 the file held only the starts, and a run that had not begun had none.
    """
    if "format" in data:
        return data
    step = folder.last_step()
    if not data and step:
        raise InputError("it is missing")
    starts = data["starts"] if data else []
    if not isinstance(starts, list):
        raise InputError("it holds no list of starts")
    built_envs = _noted(starts, "env") or [None]
    record = record_from_settings(settings, built_envs[0])

    facts: Tree = {"code": {copy.stem: source_digest(copy.read_bytes()) for copy in _copies(folder)}}
    if starts and "data" in starts[-1]:
        facts["env_kwargs"], facts["data"] = _data_of_format_3(settings["env_kwargs"], starts[-1]["data"])
    if _noted(starts, "init_from"):
        facts["init_from"] = _noted(starts, "init_from")[-1]
    stops = [stop for stop in _noted(starts, "stopped") if stop["step"] == step]
    if stops:
        facts["stopped_by"] = ",".join(stops[-1]["by"]) or None

    changes: Any = _changes_of_format_3(starts)
    if any(folder.path.glob("run-damaged-*.json")):
        changes = UNKNOWN
    is_finished = bool(stops) or step >= settings["total_steps"] or _reached_target(folder, settings, step)
    # A study gave its selection runs these seeds.
    is_in_study = any((folder.path.resolve().parent / name).exists() for name in ("study.journal", "study.db"))
    return dataclasses.replace(
        record.with_facts(facts),
        changes=changes,
        status="finished" if is_finished else "stopped",
        step=step,
        is_selection=is_in_study and 1_000_000 <= settings["seed"] < 2_000_000,
        starts=starts,
    ).to_data()


def _noted(starts: list[Tree], key: str) -> list[Any]:
    return [start[key] for start in starts if start.get(key)]


def _copies(folder: Any) -> list[Path]:
    return sorted((folder.path / "modules").glob("*.py"))


def _data_of_format_3(env_kwargs: Tree, digests: Tree) -> tuple[Tree, Tree]:
    """Move the digest of a file that `env_kwargs` names from the file's name to the setting's."""
    env_kwargs = dict(env_kwargs)
    digests = dict(digests)
    for key, value in env_kwargs.items():
        if isinstance(value, str) and Path(value).name in digests:
            digests[f"env_kwargs.{key}"] = digests.pop(Path(value).name)
            env_kwargs[key] = DATA_IN_SETTING
    return env_kwargs, digests


def _changes_of_format_3(starts: list[Tree]) -> list[Tree]:
    """Read the changes, which a start listed as sentences such as "total_steps 128, not 64"."""
    changes = []
    for index, start in enumerate(starts):
        values = {}
        before = {}
        for sentence in start.get("changed_settings", []):
            name, _, texts = sentence.partition(" ")
            new, _, old = texts.partition(", not ")
            values[name] = _read_flag(new)
            before[name] = _read_flag(old)
        for name in ("code", "data"):
            earlier = starts[max(index - 1, 0)].get(name)
            if earlier is not None and earlier != start.get(name):
                values[f"{name}_digest"] = start.get(name)
                before[f"{name}_digest"] = earlier
        # A later start at the same step, or at an earlier one, began again from before this change.
        was_undone = any(later["step"] <= start["step"] for later in starts[index + 1 :])
        if values and not (was_undone and start.get("changed_settings")):
            changes.append({"step": start["step"], "values": values, "before": before})
    return changes


def _read_flag(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text


def _reached_target(folder: Any, settings: Tree, step: int) -> bool:
    if settings["target_return"] is None:
        return False
    for row in folder.metrics.rows():
        if row["step"] == step and (row.get("episodes") or 0) >= 10:
            return (row.get("return_mean") or 0) >= settings["target_return"]
    return False


# Scores


def upgraded_score(score: Tree, settings: Tree, folder: Any) -> Tree:
    """Upgrade a result of `evaluate`. `folder` is its RunFolder, and `settings` are the run's."""
    changed = score.get("changed_settings")
    if "changed_settings" not in score:  # Format 1 named no changes, and scored Atari on the wrappers.
        changed = {"backend": "wrappers"} if _is_atari(settings) else {}
    if "origin" not in score and isinstance(changed, dict) and "env" in changed:
        changed = changed | {"env": _with_fixed_frame_skip(changed["env"])}
    origin = score.get("origin", {})
    if isinstance(origin, dict) and "changed_files" not in origin:
        origin = origin | {"changed_files": _changed_files_of_format_3(origin, folder)}
    return score | {"changed_settings": changed, "origin": origin}


def _changed_files_of_format_3(origin: Tree, folder: Any) -> Tree:
    """Compare a score's digests with the run's. That of the code was of the bytes of all the copies."""
    changed = {}
    if origin.get("code"):
        hashes = sorted(hashlib.sha256(copy.read_bytes()).digest() for copy in _copies(folder))
        if origin["code"] != hashlib.sha256(b"".join(hashes)).hexdigest()[:8]:
            changed["code"] = origin["code"]
    if origin.get("data"):
        trained_on = (_noted(folder.starts(), "data") or [{}])[-1]
        changed |= {name: digest for name, digest in origin["data"].items() if trained_on.get(name, digest) != digest}
    return changed


# Studies


def upgrade_study(folder: Path, study_name: str, open_journal: Callable[[Path], Any]) -> None:
    """Copy a study that was kept in SQLite into the journal that studies now have."""
    journal = folder / "study.journal"
    database = folder / "study.db"
    if journal.exists() or not database.exists():
        return
    import optuna
    from sqlalchemy import URL

    draft = folder / ".study.journal.partial"
    draft.unlink(missing_ok=True)
    source = optuna.storages.RDBStorage(str(URL.create("sqlite", database=str(database))))
    optuna.copy_study(from_study_name=study_name, from_storage=source, to_storage=open_journal(draft))
    draft.replace(journal)


# Checkpoints


def upgraded_archive(tree: Tree) -> Tree:
    """Upgrade the content of a policy file or a training file."""
    version = tree["format"]
    if "config" in tree:
        if version < 2:
            tree = _policy_of_format_1(tree)
        if version < 3:
            tree = _policy_of_format_2(tree)
        if version < 4:
            tree = tree | {"config": _settings_of_format_3(tree["config"])}
        if "pads_images" not in tree:
            tree = _policy_without_padding(tree)
    elif "envs" in tree:
        if version < 2:
            tree = _training_of_format_1(tree)
        if version < 3:
            tree = _training_of_format_2(tree)
        if version < 4:
            tree = _training_of_format_3(tree)
    return tree


def _policy_of_format_1(policy: Tree) -> Tree:
    """Upgrade a policy that held no graph, and made one vector of a nested observation or a Box with four axes."""
    space = policy["spaces"]["observation"]
    config = policy["config"]
    if "parts" in space or (space["kind"] == "Box" and space["low"].ndim == 4):
        config = config | {"picture_layout": "flat"}
    return policy | {"config": config, "graph": None, "env_state": []}


def _training_of_format_1(training: Tree) -> Tree:
    """Upgrade a training state that had only Adam, no hook, and observations of one part."""
    envs = []
    for env in training["envs"]:
        if "observation" in env:
            env = env | {"observation": {OBSERVATIONS: env["observation"]}}
        envs.append(env | {"env_state": [], "learner_rewards": None})
    return training | {
        "optimizer": training["adam"],
        "hook": {"state": {}, "metrics": {}},
        "tally": training["tally"] | {"infos": {}},
        "envs": envs,
    }


def _policy_of_format_2(policy: Tree) -> Tree:
    """Upgrade a policy that had one agent, and only our own distributions."""
    layouts = _layouts_of_format_2(policy["spaces"]["observation"], policy["config"])
    spaces = policy["spaces"] | {"agents": [], "global_state_size": 0, "layouts": layouts}
    return policy | {"config": _settings_of_format_2(policy["config"]), "spaces": spaces, "sampler": None}


def _layouts_of_format_2(space: Tree, config: Tree, path: tuple[str, ...] = ()) -> dict[str, str]:
    """Return each image's layout. The last axis held the channels if it was the shortest."""
    layouts: dict[str, str] = {}
    parts = space.get("parts", ())
    for key, part in zip(space.get("keys") or range(len(parts)), parts, strict=False):
        layouts |= _layouts_of_format_2(part, config, (*path, str(key)))
    if space["kind"] != "Box" or space["low"].ndim < 3 or config.get("picture_layout", "auto") != "auto":
        return layouts
    shape = space["low"].shape
    if len(shape) == 4 and config.get("network_factory") and config.get("network") != "conv" and not path:
        layout = "flat"
    elif shape[-1] < min(shape[-3:-1]):
        layout = "channels_last"
    else:
        layout = "channels_first"
    return layouts | {".".join(path): layout}


def _training_of_format_2(training: Tree) -> Tree:
    """Upgrade a training state that had one optimiser and one state of the user's."""
    optimizer = training["optimizer"]
    return training | {
        "optimizers": {"": optimizer | {"attributes": {"": optimizer.get("scalars", {})}}},
        "auxiliary": [],
        "last_metrics": training["hook"]["metrics"],
        "user_states": [training["hook"]["state"]],
        "envs": [{"env_state": []} | env for env in training["envs"]],
    }


def _policy_without_padding(policy: Tree) -> Tree:
    """Keep the convolutions unpadded, though they may miss an image's edge, and the reward scale as it stands."""
    policy = policy | {"pads_images": False}
    if "return_moments" in policy:
        policy["return_moments"] = policy["return_moments"] | {"largest": 0.0}
    return policy


def _training_of_format_3(training: Tree) -> Tree:
    """Give the state of every kind of env the same keys."""
    envs = []
    for env in training["envs"]:
        envs.append({"attributes": {}, "next_attributes": {}, "seeded_episode": env.get("episode")} | env)
    return training | {"envs": envs}
