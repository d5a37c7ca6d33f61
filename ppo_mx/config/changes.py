"""Which settings may change once a policy has been trained."""

from collections.abc import Iterable, Mapping
from typing import Any

from ppo_mx.config import references
from ppo_mx.config.experiment import CODE_KEYS, with_defaults
from ppo_mx.config.metadata import action_settings, fixed_settings, setting_names
from ppo_mx.config.setting_types import to_flag
from ppo_mx.config.settings import Config
from ppo_mx.errors import InputError

SHAPES_THE_ACTIONS = action_settings(Config)  # SHIM
INCIDENTAL = [
    name for name in setting_names(Config, "hardware", "logging") if name not in ("label", "eval_episodes")
]  # SHIM


def refuse_changes(names: Iterable[str], trained: Mapping[str, Any], now: Mapping[str, Any], source: str) -> None:
    def shown(value: Any) -> str:  # Code that no file holds may be handed in anew.
        return references.display_name(value) if references.UNSAVED in str(value) else to_flag(value)

    for name in names:
        if trained[name] != now[name] and not (references.UNSAVED in str(trained[name]) and now[name]):
            raise InputError(
                f"{source} has {name} {shown(now[name])}, but the policy was trained with {shown(trained[name])}. "
                "That would be another policy."
            )


def compare_with_training(
    policy: Mapping[str, Any], settings: Mapping[str, Any], source: str, also_fixed: Iterable[str] = ()
) -> list[str]:
    """Refuse settings that do not fit the policy, and describe the other changes."""
    trained, now = with_defaults(policy["config"]), with_defaults(settings)
    refuse_changes([*fixed_settings(Config), *also_fixed], trained, now, source)
    compared = [name for name in now if name in trained and name not in (*CODE_KEYS, *INCIDENTAL, "label")]
    return [
        f"{name} {to_flag(now[name])}, not {to_flag(trained[name])}" for name in compared if now[name] != trained[name]
    ]
