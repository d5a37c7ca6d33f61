"""From --search flags and a module's `search` to Optuna's distributions."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from ppo_mx.cli.grid import split_axis
from ppo_mx.config import Config
from ppo_mx.config.setting_types import to_flag
from ppo_mx.errors import InputError

USAGE = "a range as LOW:HIGH or log:LOW:HIGH, or two or more choices"


def read_search_space(declared: Any, flags: Sequence[Sequence[str]], config: Config) -> dict[str, BaseDistribution]:
    """A flag replaces what the module declares for the same setting."""
    if not isinstance(declared, Mapping):
        raise InputError(
            'A module\'s `search` must be a dict, as in {"learning_rate": "log:1e-5:1e-2", "epochs": [4, 10]}.'
        )
    axes = {name: list(values) if isinstance(values, list | tuple) else [values] for name, values in declared.items()}
    axes |= dict(map(split_axis, flags))
    if not axes:
        raise InputError("Name what to search, as in: --search learning-rate log:1e-5:1e-2 --search epochs 4 10")
    if "seed" in axes:
        raise InputError("seed cannot be searched: each trial has its own.")
    return {name: _distribution(name, values, config) for name, values in axes.items()}


def _distribution(name: str, values: list[Any], config: Config) -> BaseDistribution:
    def read(value: Any) -> Any:
        return getattr(config._changed(**{name: value}), name)

    if len(values) > 1:
        if any(map(callable, values)):
            raise InputError(f"The choices for {name} must name their code as text, as in 'my_module:my_function'.")
        return CategoricalDistribution(list(dict.fromkeys(to_flag(read(value)) for value in values)))
    parts = str(values[0]).lower().split(":") if values else []
    is_log = parts[:1] == ["log"]
    ends = [read(part) for part in parts[is_log:]] if len(parts) == 2 + is_log else []
    kinds: dict[type, Any] = {int: IntDistribution, float: FloatDistribution}
    with suppress(KeyError, IndexError, TypeError, ValueError):
        if ends[0] < ends[1]:
            return kinds[type(ends[0])](*ends, log=is_log)
    raise InputError(f"The search over {name} takes {USAGE}. A range must rise, and a log range lie above 0.")
