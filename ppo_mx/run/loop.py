"""The training loop: iterate, log, evaluate, checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from ppo_mx.config import references
from ppo_mx.envs.probe import EnvDescription
from ppo_mx.errors import InputError, LateInputError, RunError, WriteError
from ppo_mx.messages import say
from ppo_mx.parallel.ranks import Ranks
from ppo_mx.policy import Policy
from ppo_mx.run.callbacks import Callback, Iteration
from ppo_mx.run.checks import check_network_is_unchanged
from ppo_mx.run.evaluation import Evaluation, evaluate
from ppo_mx.run.interrupts import Interrupts
from ppo_mx.run.job import Job
from ppo_mx.run.recorder import Recorder
from ppo_mx.run.trainer import Trainer, whole_state
from ppo_mx.run_folder.checkpoints import POLICY, TRAINING
from ppo_mx.seeds import Stream


def crossed(interval: int, before: int, after: int) -> bool:
    """Steps advance in strides, so they seldom land on a multiple of the interval."""
    return after // interval > before // interval


@dataclass
class Loop:
    trainer: Trainer
    job: Job
    env: EnvDescription
    open_recorder: Callable[[], Recorder]
    ranks: Ranks
    interrupts: Interrupts
    callbacks: Sequence[Callback]
    passed_callbacks: Sequence[Callback]
    """Those of a call, which are no part of the run's code."""
    earlier_seconds: float
    _began: float = field(default_factory=perf_counter)

    def run(self) -> None:
        agent, self.experiment = self.trainer.agent, self.job.experiment
        self._described = {"config": self.experiment.to_data(), "spaces": agent.spaces.state(), **agent.graphs()}
        self.recorder: Recorder | None = None
        self._has_folder = False
        self._snapshot = self._take_snapshot()
        try:
            if self.job.resuming:
                self._open_folder()
            while self._advance():
                pass
        except (Exception, KeyboardInterrupt, SystemExit) as fault:
            if self._has_folder and self.ranks.all_raised(fault):
                self._save_and_raise(fault)
            raise

    def _open_folder(self) -> None:
        with self.ranks.sync_errors():
            self.recorder = self.open_recorder() if self.ranks.is_leader else None
        self._has_folder = True
        # A rank that is killed gives the others no chance to save, and init_from's run may go away.
        if self.ranks.count > 1 or self.experiment.config.init_from:
            self._save_snapshot()

    def _advance(self) -> bool:
        """Run one iteration, and return whether to go on."""
        config, log, ranks = self.experiment.config, self.trainer.episodes, self.ranks
        before = log.step
        measured, episodes = self.trainer.iterate()
        snapshot = self._take_snapshot()
        if not self._has_folder:  # The first iteration has tried all of the user's code on real samples.
            self._open_folder()
        step = log.step
        metrics = {"step": step, "wall_seconds": self._wall_seconds(), **measured}

        last = step >= config.total_steps or log.has_reached(config.target_return)
        is_due = config.eval_interval and (last or crossed(config.eval_interval, before, step))
        evaluation = self._evaluate() if is_due else None
        if self._call_back(metrics, evaluation, last):
            last, evaluation = True, self._evaluate() if config.eval_interval and not is_due else evaluation

        is_best = False
        with ranks.sync_errors():
            if self.recorder:
                logged = last or before == 0 or crossed(config.log_interval, before, step)
                if logged:
                    check_network_is_unchanged(self.trainer.agent)
                self.recorder.add_iteration(metrics, episodes, logged)
                is_best = bool(evaluation and self.recorder.add_evaluation(step, self._wall_seconds(), evaluation))

        self._snapshot = snapshot[0], snapshot[1] | {"wall_seconds": self._wall_seconds()}
        if last or any(ranks.gather(is_best)) or crossed(config.checkpoint_interval, before, step):
            self._save_snapshot()
        return not last

    def _wall_seconds(self) -> float:
        return round(self.earlier_seconds + perf_counter() - self._began, 3)

    def _evaluate(self) -> Evaluation:
        env_state = self.ranks.gather(self.trainer.ppo.collector.envs.state()[0].get("env_state", []))[0]
        stream = Stream.PERIODIC_EVALUATION
        return evaluate(
            self.trainer.agent, self.experiment, self.env, stream, env_state, self.ranks, self.interrupts.check
        )

    def _call_back(self, metrics: dict[str, Any], evaluation: Evaluation | None, is_last: bool) -> bool:
        """Return whether a callback asked to stop."""
        stop_requested = False
        with self.ranks.sync_errors():
            if (self.callbacks or self.passed_callbacks) and self.ranks.is_leader:
                policy = Policy(self.trainer.agent, metrics["step"])
                iteration = Iteration(
                    metrics, policy, self.job.folder.path, evaluation.details() if evaluation else None
                )
                for callback in (*self.callbacks, *self.passed_callbacks):
                    callback(iteration)
                    if iteration._stop_requested and not (stop_requested or is_last):
                        names = [] if callback in self.callbacks else [references.display_name(callback)]
                        self.job.folder.record_stop(metrics["step"], names)
                    stop_requested = iteration._stop_requested
        return any(self.ranks.gather(stop_requested))

    def _take_snapshot(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Hold a checkpoint in memory, so that the next iteration can be abandoned at any moment."""
        log = self.trainer.episodes
        with self.ranks.sync_errors():
            training = {**self.trainer.state(), "wall_seconds": self._wall_seconds()}
        policy = {
            "step": log.step,
            "reached_target": log.has_reached(self.experiment.config.target_return),
            **self._described,
            "env_state": training["envs"][0].get("env_state", []),
            **(self.trainer.agent.state() if self.ranks.is_leader else {}),
        }
        return policy, training

    def _save_snapshot(self) -> None:
        policy, training = self._snapshot
        with self.interrupts.shield():
            parts = self.ranks.gather_on_leader(training | {"unsaved_state": self.trainer.unsaved_state()})
            with self.ranks.sync_errors():
                if self.recorder:
                    self.recorder.add_checkpoint(policy["step"], {POLICY: policy, TRAINING: whole_state(parts)})

    def _save_and_raise(self, fault: BaseException) -> None:
        step = self._snapshot[0]["step"]
        try:
            self._save_snapshot()
            outcome = f"Step {step:,} is saved."
        except (InputError, RunError) as failed_save:
            repeated = str(fault) == str(failed_save) or isinstance(fault, WriteError)
            outcome = ("" if repeated else f"{failed_save} ") + "The earlier checkpoints are whole."
        advice = f"{outcome} To go on: {self.job.folder.resume_command}"
        if isinstance(fault, SystemExit):
            fault = RunError(f"The run's own code called sys.exit({'' if fault.code is None else repr(fault.code)}).")
        if not isinstance(fault, KeyboardInterrupt | RunError | InputError):
            say(advice)
            raise fault
        kind = LateInputError if isinstance(fault, InputError) else type(fault)
        raise self.ranks.shared(kind(f"{str(fault) or 'Interrupted.'}\n{advice}")) from None
