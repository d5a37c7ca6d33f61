"""Which settings may change once a policy has been trained."""

from collections.abc import Iterable, Mapping
from typing import Any

from ppo_mx.config import references
from ppo_mx.config.experiment import CODE_KEYS, with_defaults
from ppo_mx.config.setting_types import to_flag
from ppo_mx.errors import InputError

SHAPES_THE_ACTIONS = (
    *("normalize_observations", "normalize_pictures", "observation_scale", "drop_observations"),
    *("flatten_observations", "action_bounding", "network", "conv_strides", "center_pictures", "activation"),
    *("layer_norm", "memory", "distribution", "state_dependent_std", "observation_clip"),
)
"""With another value, the same weights would be another policy."""
FIXED_BY_TRAINING = (
    *SHAPES_THE_ACTIONS,
    *("network_factory", "hidden_sizes", "value_hidden_sizes", "conv_filters", "conv_kernels", "shared_trunk"),
    *("memory_size", "scale_rewards", "baseline", "action_masks", "picture_layout", "central_critic"),
    *("residual_blocks", "value_bins"),
)
INCIDENTAL = (
    *("device", "precision", "threads", "workers", "env_workers", "eager", "log_interval", "eval_interval"),
    *("checkpoint_interval", "keep_checkpoints", "tensorboard", "watch", "info_keys"),
)
"""These change what is learned by rounding and sampling at most."""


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
    refuse_changes([*FIXED_BY_TRAINING, *also_fixed], trained, now, source)
    compared = [name for name in now if name in trained and name not in (*CODE_KEYS, *INCIDENTAL, "label")]
    return [
        f"{name} {to_flag(now[name])}, not {to_flag(trained[name])}" for name in compared if now[name] != trained[name]
    ]
