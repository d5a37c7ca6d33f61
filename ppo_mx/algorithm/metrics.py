"""The numbers that a user's functions log."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppo_mx.config import Config
from ppo_mx.config.setting_types import COLUMN_NAME
from ppo_mx.errors import InputError

FIT_METRICS = {"grad_norm", "gradient_steps", "reached_target_kl"}
"""An update function may pass these on."""
OUR_METRICS = (
    *("step", "wall_seconds", "episodes", "return_mean", "length_mean", *FIT_METRICS),
    *("explained_variance", "steps_per_second", "env_seconds", "inference_seconds", "update_seconds"),
)


def check_metric_name(name: Any, config: Config, owner: str) -> None:
    ours = (*OUR_METRICS, *config._scheduled_settings(), *(f"{key}_mean" for key in config.info_keys))
    if not isinstance(name, str) or not re.fullmatch(COLUMN_NAME, name) or name in ours:
        raise InputError(f"{owner} cannot be named {name!r}. Use a new name, of letters, digits and _ . / -")


def checked_metrics(logged: Any, config: Config, owner: str) -> dict[str, float]:
    """What a user's function has returned."""
    numbers = {name: np.asarray(value) for name, value in logged.items()} if isinstance(logged, Mapping) else {}
    if not isinstance(logged, Mapping | None) or any(
        n.size != 1 or n.dtype.kind not in "fiub" for n in numbers.values()
    ):
        raise InputError(f"{owner} returns None or a dict of single numbers to log.")
    for name in numbers.keys() - FIT_METRICS:
        check_metric_name(name, config, "A metric")
    return {name: number.item() + 0 for name, number in numbers.items()}
