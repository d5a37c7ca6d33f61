"""What a run writes while it trains. Only the leading rank has a Recorder."""

import math
from collections.abc import Sequence
from typing import Any

from ppo_mx.config.settings import Config
from ppo_mx.envs.evaluation import Evaluation
from ppo_mx.run.progress import ProgressReport
from ppo_mx.run_folder.folder import RunFolder
from ppo_mx.run_folder.tables import Row


class Recorder:
    def __init__(self, folder: RunFolder, config: Config, settings: dict[str, Any], step: int, quiet: bool) -> None:
        """Take the folder back to `step`, so that no row will repeat."""
        self._folder = folder
        self._keep_checkpoints = config.keep_checkpoints
        for table in folder.tables:
            table.rewind(step)
        folder.checkpoints.set_aside_after(step)
        scores = [row["mean_return"] or 0.0 for row in folder.evaluations.read()]
        self._best_return = max(scores, default=-math.inf)
        self._events = None
        if config.tensorboard:
            from ppo_mx.run_folder.events import EventLog

            self._events = EventLog(folder, settings)
        self._progress = ProgressReport(step, config.total_steps, quiet)

    def add_iteration(self, metrics: Row, episodes: Sequence[Row], logged: bool) -> None:
        self._folder.episodes.append(episodes)
        if logged:
            self._folder.metrics.append([metrics])
            if self._events:
                self._events.add("train", metrics)
        self._progress.show(metrics, logged)

    def add_evaluation(self, step: int, wall_seconds: float, evaluation: Evaluation) -> bool:
        """Return whether it is the best so far."""
        row = {"step": step, "wall_seconds": wall_seconds, **evaluation.summary()}
        self._folder.evaluations.append([row])
        if self._events:
            self._events.add("evaluation", row)
        self._progress.note(f"Evaluation at step {step:,}: {evaluation}")
        self._best_return = max(self._best_return, evaluation.mean_return)
        return evaluation.mean_return == self._best_return

    def add_checkpoint(self, step: int, files: dict[str, dict[str, Any]]) -> None:
        for table in self._folder.tables:
            table.sync()  # A checkpoint must not outlive the rows that lead up to it.
        self._folder.checkpoints.save(step, files)
        self._folder.checkpoints.prune(self._keep_checkpoints, next(iter(self._folder.steps_by_score()), None))

    def close(self) -> None:
        self._progress.close()
        if self._events:
            self._events.close()
