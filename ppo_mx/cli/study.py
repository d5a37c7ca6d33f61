"""An Optuna study in a folder: which trial comes next, which to stop early, and what came of each."""

import math
import re
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import IO, Any

import optuna
from optuna.distributions import BaseDistribution, distribution_to_json
from optuna.trial import FrozenTrial, TrialState

from ppo_mx.analysis.references import Reference
from ppo_mx.cli.grid import UNSAFE_IN_NAMES
from ppo_mx.cli.study_storage import NAME, open_storage
from ppo_mx.cli.trials import Lane, Outcome, Trial, Work, claim, ready_for_trials, taking_turns
from ppo_mx.config.experiment import Experiment
from ppo_mx.errors import InputError, RunError
from ppo_mx.messages import say
from ppo_mx.run_folder.folder import RunFolder

# Far from the seeds that people choose, so that any of those is new to the search.
FIRST_TRIAL_SEED, FIRST_FINAL_SEED = 1_000_000, 2_000_000
STAGES, FIRST_JUDGED_STAGE = 10, 3
SECONDS_BETWEEN_LOOKS = 0.5
RAW = Reference(0, 1)


class Study:
    """A trial is one run on each of `envs`. Its score is the mean of their normalised scores."""

    def __init__(
        self,
        folder: Path,
        base: Experiment,
        space: dict[str, BaseDistribution],
        prune: bool,
        envs: Mapping[str, Reference],
    ) -> None:
        """Call it with the folder locked."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._folder, self._base, self._space, self._envs = folder, base, space, envs
        pruner = optuna.pruners.MedianPruner(n_warmup_steps=FIRST_JUDGED_STAGE) if prune else optuna.pruners.NopPruner()
        self.optuna = optuna.create_study(
            storage=open_storage(folder), study_name=NAME, direction="maximize", pruner=pruner, load_if_exists=True
        )
        described: dict[str, Any] = {name: distribution_to_json(distribution) for name, distribution in space.items()}
        described |= {f"--envs {env}": list(reference[:2]) for env, reference in envs.items()}
        if self.optuna.user_attrs.get("space", described) != described:
            raise InputError(f"{folder} holds a search over other ranges or envs. Choose another --study-dir.")
        self.optuna.set_user_attr("space", described)
        self.lost: set[int] = set()
        self._last_looks: dict[int, float] = {}

    def _take(self, count: int, claims: ExitStack) -> tuple[optuna.Trial, IO[bytes]] | None:
        """One that was cut off, or else a new one until there are `count`."""
        trials = self.optuna.get_trials(deepcopy=False)
        unfinished = [trial for trial in trials if trial.state == TrialState.RUNNING and trial.number not in self.lost]
        for number in [trial.number for trial in unfinished] + [len(trials)] * (len(trials) < count and not self.lost):
            with ExitStack() as attempt:
                held = attempt.enter_context(claim(self._folder / f"trial-{number:04d}"))
                if not held or (number < len(trials) and self.optuna.trials[number].state.is_finished()):
                    continue
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
                    # The liar keeps trials that run side by side from trying the same place.
                    seed = (self._base.config.seed + number) % 2**32
                    self.optuna.sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
                asked = (
                    optuna.Trial(self.optuna, trials[number]._trial_id) if number < len(trials) else self.optuna.ask()
                )
                for name, distribution in self._space.items():
                    asked._suggest(name, distribution)
                claims.push(attempt.pop_all())
                return asked, held
        return None

    def work(self, count: int, lane: Lane) -> Work:
        while True:
            with ExitStack() as claims:
                with taking_turns(self._folder):
                    taken = self._take(count, claims)
                if taken is None:
                    return
                yield from self._try(*taken, lane)

    def _try(self, asked: optuna.Trial, held: IO[bytes], lane: Lane) -> Work:
        name = f"trial-{asked.number:04d}"
        try:
            runs = self.runs(name, asked.params, FIRST_TRIAL_SEED + asked.number)
        except Exception as fault:  # The user's code may refuse these values in any way.
            say(f"{name} failed: {fault}")
            return self._rule_out(asked, str(fault))
        for index, run in enumerate(runs):
            judge = partial(self._should_stop, asked, runs[: index + 1])
            outcome = (yield from run.run(lane, held, judge)) if run.score() is None else Outcome.SCORED
            self._report(asked, runs[: index + 1])
            if outcome == Outcome.LOST:
                return self.lost.add(asked.number)
            if outcome != Outcome.SCORED:
                return self._rule_out(asked, f"see {run.log.name}" if outcome == Outcome.FAILED else None)
        return self.optuna.tell(asked, self.score(runs))

    def _rule_out(self, asked: optuna.Trial, fault: str | None) -> None:
        """TPE ignores a trial that failed, and would try there again. It avoids one that was pruned."""
        if fault:
            asked.set_user_attr("fault", fault)
        self.optuna.tell(asked, state=TrialState.PRUNED)

    def runs(self, name: str, values: dict[str, Any], seed: int) -> list[Trial]:
        changes = {f"{name}-{re.sub(UNSAFE_IN_NAMES, '-', env)}": {"env": env} for env in self._envs} or {name: {}}
        return [
            Trial(
                ready_for_trials(self._base.replace(**values | change, seed=seed))[0], RunFolder(self._folder / folder)
            )
            for folder, change in changes.items()
        ]

    def _normalized(self, run: Trial, score: Any) -> float:
        return self._envs.get(run.experiment.config.env, RAW).normalized(score)

    def score(self, runs: Sequence[Trial]) -> float | None:
        scores = [run.score() for run in runs]
        return None if None in scores else fmean(map(self._normalized, runs, scores))

    def _report(self, asked: optuna.Trial, runs: Sequence[Trial]) -> bool:
        """The last run's training return at each tenth that has gone by, plus the earlier runs' scores. Any new?"""
        (*earlier, run), known = runs, self.optuna.get_trials(deepcopy=False)[asked.number].intermediate_values
        due: dict[int, float] = {}
        with suppress(InputError, RunError):
            steps, returns = run.folder.metrics.column("return_mean")
            stage_steps = run.experiment.config.total_steps / STAGES
            reached = min(math.floor(steps[-1] / stage_steps), STAGES - 1) if len(steps) else 0
            due = {
                len(earlier) * STAGES + stage: returns[steps.searchsorted(stage * stage_steps)]
                for stage in range(1, reached + 1)
            }
        for stage in (new := sorted(due.keys() - known.keys())):
            asked.report(
                sum(self._normalized(each, each.score()) for each in earlier) + self._normalized(run, due[stage]), stage
            )
        return bool(new)

    def _should_stop(self, asked: optuna.Trial, runs: Sequence[Trial]) -> bool:
        if time.monotonic() < self._last_looks.get(asked.number, 0) + SECONDS_BETWEEN_LOOKS:
            return False
        self._last_looks[asked.number] = time.monotonic()
        return self._report(asked, runs) and asked.should_prune()

    def is_over(self) -> bool:
        return not self.optuna.get_trials(deepcopy=False, states=[TrialState.RUNNING])

    def best(self, count: int) -> list[FrozenTrial]:
        """Finished trials of different values, best first."""
        distinct: dict[str, FrozenTrial] = {}
        for trial in sorted(self.optuna.get_trials(states=[TrialState.COMPLETE]), key=_rank, reverse=True):
            distinct.setdefault(repr(sorted(trial.params.items())), trial)
        return list(distinct.values())[:count]

    def importances(self) -> dict[str, float]:
        """Each setting's share in what sets the better trials apart (PED-ANOVA, arXiv:2304.10255)."""
        ended = sorted((trial for trial in self.optuna.trials if trial.state.is_finished()), key=_rank)
        ranked = optuna.create_study(direction="maximize")
        for place, trial in enumerate(ended):  # A pruned trial tells which values are bad.
            ranked.add_trial(optuna.create_trial(params=trial.params, distributions=trial.distributions, value=place))
        complete = sum(trial.state == TrialState.COMPLETE for trial in ended)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=min(complete / len(ended), 0.5))
            return optuna.importance.get_param_importances(ranked, evaluator=evaluator) if len(ended) > 1 else {}


def _rank(trial: FrozenTrial) -> tuple[float, ...]:
    """A finished trial is above any that was pruned, and one that went further above one that was pruned sooner."""
    if trial.state == TrialState.COMPLETE:
        return math.inf, trial.value or 0
    return (-1, 0) if "fault" in trial.user_attrs else max(trial.intermediate_values.items(), default=(0, 0))
