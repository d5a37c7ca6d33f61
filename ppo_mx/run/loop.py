"""The training loop: iterate, evaluate, log and save."""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from time import perf_counter
from typing import Any, NamedTuple

from ppo_mx.algorithm.metrics import note_missing_info
from ppo_mx.algorithm.ppo import PPO
from ppo_mx.config import references
from ppo_mx.errors import InputError, LateInputError, RunError, WriteError, say
from ppo_mx.policy import Policy
from ppo_mx.run.announcement import announce_unsaved_code
from ppo_mx.run.callbacks import Callback, Iteration
from ppo_mx.run.evaluation import Evaluation, describe_score, evaluate
from ppo_mx.run.health import HealthCheck
from ppo_mx.run.interrupts import Interrupts
from ppo_mx.run.planning import RunPlan, TrainingJob
from ppo_mx.run.progress import EvaluationProgress, ProgressReport
from ppo_mx.run.published import published_curves
from ppo_mx.run_folder.checkpoints import POLICY, TRAINING
from ppo_mx.run_folder.files import Row
from ppo_mx.run_folder.folder import RunFolder
from ppo_mx.run_folder.record import Status
from ppo_mx.run_folder.trackers import Trackers, chosen_trackers
from ppo_mx.seeds import Stream


class Checkpoint(NamedTuple):
    """The content of a checkpoint's two files."""

    policy: dict[str, Any]
    training: dict[str, Any]


class TrainingLoop:
    """Trains a run to its end. Every rank runs the loop, and only the leader writes."""

    def __init__(
        self,
        ppo: PPO,
        plan: RunPlan,
        job: TrainingJob,
        interrupts: Interrupts,
        callbacks: Sequence[Callback],
        passed_callbacks: Sequence[Callback],
        earlier_seconds: float,
    ) -> None:
        """`callbacks` are the hyperparameter module's, and `passed_callbacks` those of the call."""
        self._ppo = ppo
        self._config = ppo.config
        self._ranks = ppo.ranks
        self._plan = plan
        self._job = job
        self._interrupts = interrupts
        self._callbacks = callbacks
        self._passed_callbacks = passed_callbacks
        self._clock_offset = earlier_seconds - perf_counter()
        self._cleanup = ExitStack()
        self._has_folder = False
        self._recorder: Recorder | None = None
        agent = ppo.agent
        self._description = {"config": plan.experiment.to_data(), "spaces": agent.spaces.state(), **agent.graphs()}
        self._snapshot = self._take_snapshot()

    def run(self) -> None:
        """Train until the end. After an error or a signal, save the last whole iteration."""
        with self._cleanup:
            try:
                if self._job.resuming:
                    self._open_folder()
                while self._advance():
                    pass
            except (Exception, KeyboardInterrupt, SystemExit) as error:
                if self._has_folder and self._ranks.all_raised(error):
                    self._save_and_raise(error)
                raise

    def _advance(self) -> bool:
        """Run one iteration, and return whether to go on."""
        config = self._config
        before = self._ppo.step
        measured, episodes = self._ppo.iterate()
        snapshot = self._take_snapshot()
        if not self._has_folder:  # The first iteration has tried all of the user's code on real samples.
            self._open_folder()
        step = self._ppo.step
        metrics = {"step": step, "wall_seconds": self._wall_seconds(), **measured}

        is_last = step >= config.total_steps or self._ppo.has_reached_target()
        evaluation = None
        if config.eval_interval and (is_last or _crossed(config.eval_interval, before, step)):
            evaluation = self._evaluate()
        if self._call_back(metrics, evaluation, is_last):
            is_last = True
            if config.eval_interval and evaluation is None:
                evaluation = self._evaluate()

        is_best = False
        with self._ranks.sync_errors():
            if self._recorder:
                writes_row = is_last or before == 0 or _crossed(config.log_interval, before, step)
                if writes_row:
                    self._ppo.agent.check_traces_unchanged()
                self._recorder.add_iteration(metrics, episodes, writes_row)
                if evaluation:
                    is_best = self._recorder.add_evaluation(step, self._wall_seconds(), evaluation)
                self._recorder.send_to_trackers(step)

        snapshot.training["wall_seconds"] = self._wall_seconds()
        self._snapshot = snapshot
        if is_last:
            self._save_snapshot("finished")
        elif any(self._ranks.gather(is_best)) or _crossed(config.checkpoint_interval, before, step):
            self._save_snapshot()
        return not is_last

    def _open_folder(self) -> None:
        """Make the run's folder, or take a resumed one back to its checkpoint."""
        folder = self._job.folder
        with self._ranks.sync_errors():
            if self._ranks.is_leader:
                if not self._job.resuming:
                    self._cleanup.enter_context(folder.lock())
                    folder.refuse_to_overwrite()
                    announce_unsaved_code(self._plan.experiment)
                recorder = Recorder(folder, self._plan, self._snapshot.policy["step"], self._job.quiet)
                self._recorder = self._cleanup.enter_context(closing(recorder))
        self._has_folder = True
        # A rank that is killed gives the others no chance to save, and init_from's run may go away.
        if self._ranks.count > 1 or self._config.init_from:
            self._save_snapshot()

    def _wall_seconds(self) -> float:
        return round(perf_counter() + self._clock_offset, 3)

    def _evaluate(self) -> Evaluation:
        env_state = self._ranks.gather(self._ppo.envs.state()[0].get("env_state", []))[0]
        progress = None
        if self._ranks.is_leader and not self._job.quiet:
            progress = EvaluationProgress()
        return evaluate(
            self._ppo.agent,
            self._plan.experiment,
            self._plan.env,
            Stream.PERIODIC_EVALUATION,
            env_state,
            self._ranks,
            self._interrupts.check,
            progress,
        )

    def _call_back(self, metrics: dict[str, Any], evaluation: Evaluation | None, is_last: bool) -> bool:
        """Call the callbacks on the leader, and return whether one asked to stop."""
        callbacks = [*self._callbacks, *self._passed_callbacks]
        stop_requested = False
        with self._ranks.sync_errors():
            if callbacks and self._recorder:
                policy = Policy(self._ppo.agent, metrics["step"])
                scores = evaluation.details() if evaluation else None
                iteration = Iteration(metrics, policy, self._job.folder.path, scores)
                for callback in callbacks:
                    callback(iteration)
                    ends_run = iteration._stop_requested and not stop_requested and not is_last
                    if ends_run and callback not in self._callbacks:  # The module's are part of the run's code.
                        self._recorder.stopped_by = references.display_name(callback)
                    stop_requested = iteration._stop_requested
        return any(self._ranks.gather(stop_requested))

    def _take_snapshot(self) -> Checkpoint:
        """Hold this rank's part of a checkpoint in memory, so that the next iteration can be abandoned at any time."""
        ppo = self._ppo
        with self._ranks.sync_errors():
            training = ppo.state()
        training["wall_seconds"] = self._wall_seconds()
        policy = {
            "step": ppo.step,
            **self._description,
            "env_state": training["envs"][0].get("env_state", []),
        }
        if self._ranks.is_leader:
            policy |= ppo.agent.state()
        return Checkpoint(policy, training)

    def _save_snapshot(self, status: Status | None = None, error: str | None = None) -> None:
        """Write the snapshot as a checkpoint. With a `status`, also record that the run has ended."""
        policy, training = self._snapshot
        with self._interrupts.shield():
            parts = self._ranks.gather_on_leader(training)
            with self._ranks.sync_errors():
                if self._recorder:
                    self._recorder.add_checkpoint(Checkpoint(policy, PPO.merge_states(parts)))
                    if status:
                        self._recorder.record_end(policy["step"], status, error)

    def _save_and_raise(self, error: BaseException) -> None:
        """Save the last whole iteration, and raise the error with advice on how to go on."""
        if isinstance(error, SystemExit):
            status = "" if error.code is None else repr(error.code)
            error = RunError(f"The run's own code called sys.exit({status}).")
        try:
            if isinstance(error, KeyboardInterrupt):
                self._save_snapshot("stopped")
            else:
                self._save_snapshot("failed", f"{type(error).__name__}: {error}")
            outcome = f"Step {self._snapshot.policy['step']:,} is saved."
        except (InputError, RunError) as failed_save:
            outcome = "The earlier checkpoints are intact."
            if str(error) != str(failed_save) and not isinstance(error, WriteError):
                outcome = f"{failed_save} {outcome}"
        advice = f"{outcome} To resume: {self._job.folder.resume_command}"
        if not isinstance(error, KeyboardInterrupt | RunError | InputError):
            say(advice)
            raise error
        error_class = LateInputError if isinstance(error, InputError) else type(error)
        raise self._ranks.shared(error_class(f"{str(error) or 'Interrupted.'}\n{advice}")) from None


class Recorder:
    """Writes a run's record, logs and checkpoints, and shows its progress. Only the leader has one."""

    def __init__(self, folder: RunFolder, plan: RunPlan, step: int, quiet: bool) -> None:
        """Write what the run is, and take its logs back to `step`, so that no row will repeat."""
        experiment = plan.experiment
        config = experiment.config
        self.stopped_by: str | None = None
        self._folder = folder
        self._experiment = experiment
        self._record = plan.record
        self._complete_info_keys = list(config.info_keys)
        self._row: dict[str, float | None] = {}
        self._untracked_rows: dict[str, Row] = {}
        self._summary: dict[str, Any] = {"status": "failed"}  # until the run has saved how it ended

        folder.write_record(plan.record)
        self._write_experiment()
        for table in folder.tables:
            table.rewind(step)
        folder.checkpoints.set_aside_after(step)

        scores = [score for score in folder.evaluated_steps().values() if score is not None]
        self._best_return = max(scores, default=-math.inf)
        self._health = HealthCheck(config.total_steps, has_discrete_actions=bool(plan.env.spaces.actions.sizes))
        self._trackers = Trackers(chosen_trackers(config), folder, experiment.to_data())
        self._progress = ProgressReport(config, published_curves(plan.record, config), quiet)

    def _write_experiment(self) -> None:
        self._folder.write_experiment(self._experiment.to_data(), self._experiment.code)
        self._saved_modules = len(self._experiment.code.files)

    def add_iteration(self, metrics: Row, episodes: Sequence[Row], writes_row: bool) -> None:
        """Log an iteration's episodes, and with `writes_row` its metrics."""
        self._folder.episodes.append(episodes)
        for key in list(self._complete_info_keys):
            if any(episode[key] is None for episode in episodes):
                self._complete_info_keys.remove(key)
                note_missing_info(key)
        self._row |= metrics  # A number that only some iterations give waits for the next row.
        if writes_row:
            self._folder.metrics.append([self._row])
            self._untracked_rows["train"] = self._row
            self._row = {}
        self._progress.show(metrics, writes_row)
        for note in self._health.notes(metrics):
            self._progress.note(note)

    def add_evaluation(self, step: int, wall_seconds: float, evaluation: Evaluation) -> bool:
        """Log an evaluation, and return whether it is the best so far."""
        row = {"step": step, "wall_seconds": wall_seconds, **evaluation.summary()}
        self._folder.evaluations.append([row])
        self._untracked_rows["evaluation"] = row
        self._progress.note(f"Evaluation at step {step:,}: {describe_score(row)}")
        self._best_return = max(self._best_return, evaluation.mean_return)
        return evaluation.mean_return == self._best_return

    def send_to_trackers(self, step: int) -> None:
        """Send the rows that this iteration has logged. W&B takes all of a step's numbers at once."""
        if self._untracked_rows:
            self._trackers.log(step, self._untracked_rows)
            self._untracked_rows = {}

    def add_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Write a checkpoint, and delete those that are neither recent nor the best."""
        folder = self._folder
        for table in folder.tables:
            table.sync()  # A checkpoint must not outlive the rows that lead up to it.
        if len(self._experiment.code.files) > self._saved_modules:  # The user's code has imported more.
            self._write_experiment()
        folder.checkpoints.save(checkpoint.policy["step"], {POLICY: checkpoint.policy, TRAINING: checkpoint.training})
        best = folder.steps_by_score()[:1]
        may_be_best = [step for step, score in folder.evaluated_steps().items() if score is None]
        folder.checkpoints.prune(self._experiment.config.keep_checkpoints, [*best, *may_be_best])

    def record_end(self, step: int, status: Status, error: str | None) -> None:
        record = self._record
        self._summary = {"status": status}
        if status == "finished":
            record = record.with_facts({"stopped_by": self.stopped_by})
            self._summary["final_score"] = self._folder.evaluated_steps().get(step)
        self._folder.write_record(dataclasses.replace(record, step=step, status=status, error=error))

    def close(self) -> None:
        self._progress.close()
        self._trackers.close(self._summary)


def _crossed(interval: int, before: int, after: int) -> bool:
    """Return whether a multiple of the interval was passed. Steps advance in strides, so they seldom land on one."""
    return after // interval > before // interval
