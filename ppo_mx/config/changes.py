"""Comparing a run's settings with those that its policy was trained with."""

from collections.abc import Iterable, Mapping
from typing import Any

from ppo_mx.config import references
from ppo_mx.config.experiment import CODE_KEYS, with_defaults
from ppo_mx.config.metadata import action_settings, fixed_settings, setting_names
from ppo_mx.config.setting_types import to_flag
from ppo_mx.config.settings import Config
from ppo_mx.errors import InputError

SHAPES_THE_ACTIONS = action_settings(Config)  # SHIM
INCIDENTAL = [n for n in setting_names(Config, "hardware", "logging") if n not in ("label", "eval_episodes")]  # SHIM


def compare_with_training(
    policy: Mapping[str, Any], settings: Mapping[str, Any], source: str, also_fixed: Iterable[str] = ()
) -> list[str]:
    """Refuse saved `settings` that do not fit the policy, and return a description of each other change."""
    trained = with_defaults(policy["config"])
    now = with_defaults(settings)
    refuse_changes([*fixed_settings(Config), *also_fixed], trained, now, source)
    ignored = {*CODE_KEYS, *setting_names(Config, "hardware", "logging")}
    changes = []
    for name in now:
        if name in trained and name not in ignored and now[name] != trained[name]:
            changes.append(f"{name} {to_flag(now[name])}, not {to_flag(trained[name])}")
    return changes


def refuse_changes(names: Iterable[str], trained: Mapping[str, Any], now: Mapping[str, Any], source: str) -> None:
    """Refuse any change to the settings with these names. `source` says where the new values come from."""
    for name in names:
        is_supplied_again = _is_unsaved(trained[name]) and now[name]  # Code that no file holds must be passed anew.
        if trained[name] != now[name] and not is_supplied_again:
            raise InputError(
                f"{source} has {name} {_show(now[name])}, but the policy was trained with {_show(trained[name])}. "
                "That would be another policy."
            )


def _is_unsaved(value: Any) -> bool:
    return references.UNSAVED in str(value)


def _show(value: Any) -> str:
    if _is_unsaved(value):
        return references.display_name(value)
    return to_flag(value)
