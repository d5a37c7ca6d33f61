"""The largest and smallest values that a run accepts."""

from collections.abc import Mapping
from typing import Any

from ppo_mx.config.schedules import levels
from ppo_mx.errors import InputError

LIMITS = {
    "num_envs": 65_536,
    "threads": 256,
    "workers": 256,
    "env_workers": 256,
    "eval_episodes": 10_000_000,
    "memory_size": 16_384,
    "value_bins": 4_096,
    "residual_blocks": 256,
    **dict.fromkeys(("hidden_sizes", "value_hidden_sizes", "conv_filters", "conv_kernels", "conv_strides"), 65_536),
}
FEWEST_VALUE_BINS = 21
# MXNet reads these as float32.
SINGLE_PRECISION = (
    "epsilon",
    "learning_rate",
    "weight_decay",
    "adam_epsilon",
    "huber_delta",
    "value_weight",
    "clone_weight",
    "entropy_weight",
)
SMALLEST, LARGEST = 1e-30, 1e30


def check_limits(settings: Mapping[str, Any]) -> None:
    for name, limit in LIMITS.items():
        value = settings[name] or 0
        if max(value if isinstance(value, tuple) else [value]) > limit:
            raise InputError(f"{name} cannot be {value}: the limit is {limit:,}.")
    if 0 < (settings["value_bins"] or 0) < FEWEST_VALUE_BINS:
        raise InputError(f"value_bins must be at least {FEWEST_VALUE_BINS}. Fewer are too wide to hold a value.")
    for name in SINGLE_PRECISION:
        if any(level and not SMALLEST <= level <= LARGEST for level in levels(settings[name])):
            raise InputError(f"{name} must be 0 or lie between {SMALLEST:g} and {LARGEST:g}, to fit in float32.")
