"""Trackers, which mirror a run's CSV logs in TensorBoard or Weights & Biases."""

import heapq
import itertools
import pkgutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from operator import itemgetter
from typing import Any, Protocol

from ppo_mx.config import Config
from ppo_mx.errors import say
from ppo_mx.run_folder.files import Row
from ppo_mx.run_folder.folder import RunFolder

TRACKERS = {
    "tensorboard": "ppo_mx.run_folder.events:TensorBoardTracker",
    "wandb": "ppo_mx.run_folder.wandb_tracker:WandbTracker",
}
"""Each tracker's class, under the name of its extra. It is imported only to be used."""


class Tracker(Protocol):
    """It is built at each start from the folder and the settings, and is then given the run's whole history."""

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        """Add the numbers of a step. Each step is higher than the last."""

    def close(self, summary: Mapping[str, Any]) -> None:
        """End this start. The summary has the run's `status`, and any `final_score`."""


def chosen_trackers(config: Config) -> list[str]:
    """Return the names of the trackers that the settings turn on."""
    names = []
    if config.tensorboard:
        names.append("tensorboard")
    if config.track != "none":
        names.append(config.track)
    return names


class Trackers:
    """A run's trackers. One that fails is named and dropped, and the run goes on."""

    def __init__(self, names: list[str], folder: RunFolder, settings: Mapping[str, Any]) -> None:
        """Open the trackers, and give them the rows that the folder has already."""
        self._trackers: dict[str, Tracker] = {}
        settings = {name: value for name, value in settings.items() if name != "module_files"}
        for name in names:
            with self._dropping_on_error(name):
                self._trackers[name] = pkgutil.resolve_name(TRACKERS[name])(folder, settings)
        if self._trackers:
            self._replay(folder)

    def _replay(self, folder: RunFolder) -> None:
        train = ((row["step"], "train", row) for row in folder.metrics.rows())
        evaluation = ((row["step"], "evaluation", row) for row in folder.evaluations.rows())
        in_order = heapq.merge(train, evaluation, key=itemgetter(0))
        for step, entries in itertools.groupby(in_order, key=itemgetter(0)):
            self.log(int(step or 0), {group: row for _, group, row in entries})

    def log(self, step: int, rows: Mapping[str, Row]) -> None:
        """Log the rows of one step, by group. Each number is named `group/column`."""
        numbers = {}
        for group, row in rows.items():
            for column, number in row.items():
                if column != "step" and number is not None:
                    numbers[f"{group}/{column}"] = number
        for name, tracker in list(self._trackers.items()):
            with self._dropping_on_error(name):
                tracker.log(step, numbers)

    def close(self, summary: Mapping[str, Any]) -> None:
        for name in list(self._trackers):
            with self._dropping_on_error(name):
                self._trackers.pop(name).close(summary)

    @contextmanager
    def _dropping_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            say(
                f"The tracker {name} failed, and is now off. The CSV logs are complete. {type(error).__name__}: {error}"
            )
            if name in self._trackers:
                with suppress(Exception):
                    self._trackers.pop(name).close({"status": "running"})
