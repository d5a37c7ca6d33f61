"""The training loop: iterate, log, evaluate, checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from ppo_mx.algorithm.ppo import Trainer
from ppo_mx.config.experiment import Recipe
from ppo_mx.errors import InputError, RunError
from ppo_mx.messages import say
from ppo_mx.parallel.ranks import Ranks
from ppo_mx.policy import Policy
from ppo_mx.run.callbacks import Callback, Iteration
from ppo_mx.run.evaluation import evaluate
from ppo_mx.run.interrupts import Interrupts
from ppo_mx.run.recorder import Recorder
from ppo_mx.run.saved import policy_tree
from ppo_mx.run_folder.checkpoints import POLICY, TRAINING
from ppo_mx.run_folder.folder import RunFolder
from ppo_mx.seeds import Stream


def crossed(interval: int, before: int, after: int) -> bool:
    """Steps advance in strides, so they seldom land on a multiple of the interval."""
    return after // interval > before // interval


@dataclass
class Loop:
    trainer: Trainer
    recipe: Recipe
    settings: dict[str, Any]
    folder: RunFolder
    recorder: Recorder | None
    ranks: Ranks
    interrupts: Interrupts
    callbacks: Sequence[Callback]
    earlier_seconds: float
    _began: float = field(default_factory=perf_counter)

    def run(self) -> None:
        self._take_snapshot()
        try:
            if self.ranks.count > 1:
                self._save_snapshot()  # A rank that is killed gives the others no chance to save.
            while self._advance():
                pass
        except (Exception, KeyboardInterrupt) as fault:
            if self.ranks.all_raised(fault):
                self._save_and_raise(fault)
            raise

    def _advance(self) -> bool:
        """Run one iteration, and return whether to go on."""
        config, tally, ranks = self.recipe.config, self.trainer.tally, self.ranks
        before = tally.step
        measured, episodes = self.trainer.iterate(self.interrupts.check)
        step = tally.step
        metrics = {"step": step, "wall_seconds": self._wall_seconds(), **measured}

        stop_requested = self._call_back(metrics)
        last = stop_requested or step >= config.total_steps or tally.has_reached(config.target_return)
        with ranks.together():
            if self.recorder:
                logged = last or before == 0 or crossed(config.log_interval, before, step)
                self.recorder.add_iteration(metrics, episodes, logged)

        is_best = False
        if config.eval_interval and (last or crossed(config.eval_interval, before, step)):
            agent = self.trainer.agent
            evaluation = evaluate(agent, self.recipe, Stream.PERIODIC_EVALUATION, ranks, self.interrupts.check)
            with ranks.together():
                if self.recorder:
                    is_best = self.recorder.add_evaluation(step, self._wall_seconds(), evaluation)

        self._take_snapshot()
        if last or any(ranks.gather(is_best)) or crossed(config.checkpoint_interval, before, step):
            self._save_snapshot()
        return not last

    def _wall_seconds(self) -> float:
        return round(self.earlier_seconds + perf_counter() - self._began, 3)

    def _call_back(self, metrics: dict[str, Any]) -> bool:
        stop_requested = False
        with self.ranks.together():
            if self.callbacks and self.ranks.is_leader:
                iteration = Iteration(metrics, Policy(self.trainer.agent, metrics["step"]))
                for callback in self.callbacks:
                    callback(iteration)
                stop_requested = iteration._stop_requested
        return any(self.ranks.gather(stop_requested))

    def _take_snapshot(self) -> None:
        """Hold a checkpoint in memory, so that the next iteration can be abandoned at any moment."""
        tally = self.trainer.tally
        with self.ranks.together():
            training = {**self.trainer.state(), "wall_seconds": self._wall_seconds()}
        reached_target = tally.has_reached(self.recipe.config.target_return)
        self._snapshot = policy_tree(self.trainer.agent, self.settings, tally.step, reached_target), training

    def _save_snapshot(self) -> None:
        policy, training = self._snapshot
        with self.interrupts.shield():
            files = {POLICY: policy, TRAINING: {**training, "envs": self.ranks.concatenate(training["envs"])}}
            with self.ranks.together():
                if self.recorder:
                    self.recorder.add_checkpoint(policy["step"], files)

    def _save_and_raise(self, fault: BaseException) -> None:
        step = self._snapshot[0]["step"]
        try:
            self._save_snapshot()
            outcome = f"Step {step:,} is saved."
        except RunError as failed_save:
            repeated = isinstance(fault, RunError) and str(fault).startswith("Cannot write")
            outcome = ("" if repeated else f"{failed_save} ") + "The earlier checkpoints are whole."
        advice = f"{outcome} To go on: {self.folder.resume_command}"
        if not isinstance(fault, KeyboardInterrupt | RunError | InputError):
            say(advice)
            raise fault
        with self.ranks.together():
            raise type(fault)(f"{str(fault) or 'Interrupted.'}\n{advice}") from None
