"""What a callback sees."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from ppo_mx.config.setting_types import COLUMN_NAME
from ppo_mx.errors import InputError
from ppo_mx.policy import Policy


class Iteration:
    """One finished rollout and update, as a callback sees it."""

    def __init__(
        self,
        metrics: dict[str, float | None],
        policy: Policy,
        run_dir: Path,
        evaluation: Mapping[str, Any] | None = None,
    ) -> None:
        self._metrics = metrics
        self._built_in = set(metrics)
        self._stop_requested = False
        self.step: int = policy.step
        """Steps so far."""
        self.run_dir: Path = run_dir
        """The run's folder."""
        self.policy: Policy = policy
        """The policy being trained. Its weights change in the next iteration."""
        self.metrics: Mapping[str, float | None] = MappingProxyType(metrics)
        """This iteration's row of metrics.csv."""
        self.evaluation = evaluation
        """As `ppo_mx.evaluate` gives it, if one was due after this iteration."""

    def log(self, name: str, value: float) -> None:
        """Add `value` to the column `name` of metrics.csv. The next row has its latest value."""
        if not re.fullmatch(COLUMN_NAME, name) or name in self._built_in:
            raise InputError(
                f"A metric cannot be named {name!r}. Use an unused name, made of letters, digits and _ . / -"
            )
        self._metrics[name] = float(value)

    def stop(self) -> None:
        """End the run after this iteration, with the usual last log row, evaluation and checkpoint."""
        self._stop_requested = True


Callback = Callable[[Iteration], object]


def checked_callbacks(callbacks: Any) -> Sequence[Callback]:
    """Return the callbacks, or raise InputError if they are not a list of functions."""
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError(f"callbacks must be a list of functions, not {callbacks!r}.")
    return callbacks
