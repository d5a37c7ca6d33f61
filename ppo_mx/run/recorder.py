"""What a run writes while it trains. Only the leading rank has a Recorder."""

import math
from collections.abc import Sequence
from typing import Any

from ppo_mx.config.experiment import Experiment
from ppo_mx.run.episodes import note_missing_info
from ppo_mx.run.evaluation import Evaluation, describe_score
from ppo_mx.run.progress import ProgressReport
from ppo_mx.run_folder.folder import RunFolder
from ppo_mx.run_folder.tables import Row


class Recorder:
    def __init__(self, folder: RunFolder, experiment: Experiment, step: int, quiet: bool) -> None:
        """Take the folder back to `step`, so that no row will repeat."""
        config = experiment.config
        self._folder, self._experiment = folder, experiment
        self._saved_modules = len(experiment.code.files)
        self._keep_checkpoints, self._complete_keys = config.keep_checkpoints, list(config.info_keys)
        for table in folder.tables:
            table.rewind(step)
        folder.checkpoints.set_aside_after(step)
        scores = [score for score in folder.evaluated_steps().values() if score is not None]
        self._best_return = max(scores, default=-math.inf)
        self._events, self._row = None, dict[str, float | None]()
        if config.tensorboard:
            from ppo_mx.run_folder.events import EventLog

            self._events = EventLog(folder, experiment.to_data())
        self._progress = ProgressReport(step, config.total_steps, quiet)

    def add_iteration(self, metrics: Row, episodes: Sequence[Row], logged: bool) -> None:
        self._folder.episodes.append(episodes)
        for key in [key for key in self._complete_keys if any(episode[key] is None for episode in episodes)]:
            self._complete_keys.remove(key)
            note_missing_info(key)
        self._row |= metrics  # A number that only some iterations give waits for the next row.
        if logged:
            self._folder.metrics.append([self._row])
            if self._events:
                self._events.add("train", self._row)
            self._row = {}
        self._progress.show(metrics, logged)

    def add_evaluation(self, step: int, wall_seconds: float, evaluation: Evaluation) -> bool:
        """Return whether it is the best so far."""
        row = {"step": step, "wall_seconds": wall_seconds, **evaluation.summary()}
        self._folder.evaluations.append([row])
        if self._events:
            self._events.add("evaluation", row)
        self._progress.note(f"Evaluation at step {step:,}: {describe_score(row)}")
        self._best_return = max(self._best_return, evaluation.mean_return)
        return evaluation.mean_return == self._best_return

    def add_checkpoint(self, step: int, files: dict[str, dict[str, Any]]) -> None:
        for table in self._folder.tables:
            table.sync()  # A checkpoint must not outlive the rows that lead up to it.
        if len(self._experiment.code.files) > self._saved_modules:  # The user's code has imported more.
            self._folder.write_experiment(self._experiment.to_data(), self._experiment.code)
            self._saved_modules = len(self._experiment.code.files)
        self._folder.checkpoints.save(step, files)
        may_be_best = [step for step, score in self._folder.evaluated_steps().items() if score is None]
        self._folder.checkpoints.prune(self._keep_checkpoints, [*self._folder.steps_by_score()[:1], *may_be_best])

    def close(self) -> None:
        self._progress.close()
        if self._events:
            self._events.close()
