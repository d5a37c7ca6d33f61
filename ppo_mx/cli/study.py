"""An Optuna study in a folder: its search space, which trial comes next, which to stop early, and what came of each.

A trial is Optuna's: one choice of values. It is tried by one run on each of the study's envs.
"""

import json
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
    distribution_to_json,
)
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState

from ppo_mx.analysis.statistics import Reference
from ppo_mx.cli.scheduler import Claim, Job, Outcome, PlannedRun, folder_lock, plan_for_children, safe_name
from ppo_mx.cli.sweep import parse_value, split_axis
from ppo_mx.config import Config
from ppo_mx.config.experiment import Experiment
from ppo_mx.config.setting_types import to_flag
from ppo_mx.errors import InputError, RunError, say
from ppo_mx.run_folder.files import locked
from ppo_mx.run_folder.folder import RunFolder
from ppo_mx.run_folder.migrations import upgrade_study
from ppo_mx.run_folder.record import UNKNOWN, RunRecord

STUDY_NAME = "ppo_mx"
ERROR_KEY = "fault"  # of a failed trial's message, in the journal and in trials.csv
# Far from the seeds that people choose, so that any of those is new to the search.
FIRST_TRIAL_SEED = 1_000_000
FIRST_FINAL_SEED = 2_000_000
STAGES = 10  # A run reports its training return to the pruner at each tenth of its steps.
FIRST_JUDGED_STAGE = 3

SearchSpace = dict[str, BaseDistribution]


@dataclass
class _ActiveTrial:
    """A trial that this command has claimed, and its runs."""

    trial: optuna.Trial
    claim: Claim
    runs: list[PlannedRun]


class Study:
    """A search that several commands can share. A trial's score is the mean of its runs' normalised scores.

    Attributes:
        optuna: Optuna's own study.
        has_lost_runs: Whether a run could not write. Its trial stays open, and no new one begins.
    """

    def __init__(
        self, folder: Path, base: Experiment, space: SearchSpace, prune: bool, envs: Mapping[str, Reference]
    ) -> None:
        """Open or create the study. Call this with the folder locked."""
        self.folder = folder
        self._base = base
        self._space = space
        self._envs = envs
        self._follow_ups: list[Job] = []
        self.has_lost_runs = False

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        pruner: optuna.pruners.BasePruner = optuna.pruners.NopPruner()
        if prune:
            pruner = optuna.pruners.MedianPruner(n_warmup_steps=FIRST_JUDGED_STAGE)
        self.optuna = optuna.create_study(
            storage=_open_storage(folder),
            study_name=STUDY_NAME,
            direction="maximize",
            pruner=pruner,
            load_if_exists=True,
        )
        search: dict[str, Any] = {name: distribution_to_json(distribution) for name, distribution in space.items()}
        for env, reference in envs.items():
            search[f"--envs {env}"] = [reference.low, reference.high]
        if self.optuna.user_attrs.get("space", search) != search:
            raise InputError(f"{folder} holds a search over other ranges or envs. Choose another --study-dir.")
        self.optuna.set_user_attr("space", search)
        for env in envs or [base.config.env]:
            self._check_base(env, advice="")

    def refuse_changed_data(self, run: PlannedRun, values: Mapping[str, Any]) -> None:
        """Raise InputError if a run that has ended may have had other data or init_from weights than earlier ones."""
        if not run.folder.holds_run:
            return
        record = run.folder.read_record()
        if not _data_of(record) and not _data_of(run.plan.record):
            return
        advice = f" and delete {run.folder.path}"
        env = run.plan.experiment.config.env
        # A searched value may choose a file, so only runs with the same choices must have read the same.
        choices = {name: value for name, value in values.items() if not isinstance(value, float)}
        self._check_base(env if self._envs else self._base.config.env, advice)
        for seen in (run.plan.record, record):
            self._check_data([env, choices], _data_of(seen), advice)

    def _check_base(self, env: str, advice: str) -> None:
        """Check the data that the study's own settings read on this env now."""
        data = _data_of(plan_for_children(self._base.replace(env=env)).record)
        self._check_data(env, data | {"the list of files": ",".join(sorted(data))}, advice)

    def _check_data(self, reader: Any, data: Mapping[str, str], advice: str) -> None:
        """Compare digests with those that the same `reader` first had, which the journal keeps."""
        key = f"data of {json.dumps(reader, sort_keys=True)}"
        first = self.optuna.user_attrs.get(key, {})
        for name, digest in data.items():
            if first.get(name, digest) != digest:
                raise InputError(
                    f"The study's data has changed since it began ({name}), so its scores could not be compared. "
                    f"Restore the data{advice}, or choose another --study-dir."
                )
        if not data.keys() <= first.keys():
            self.optuna.set_user_attr(key, first | dict(data))

    def next_job(self, trial_count: int) -> Job | None:
        """Return the next run of a trial that is under way, or else the first run of another trial."""
        while not self._follow_ups and not self.has_lost_runs:
            with folder_lock(self.folder):
                claimed = self._claim_trial(trial_count)
            if claimed is None:
                break
            self._begin(*claimed)
        if self._follow_ups:
            return self._follow_ups.pop(0)
        return None

    def _claim_trial(self, trial_count: int) -> tuple[optuna.Trial, Claim] | None:
        """Claim a trial that was cut off, or else a new one until there are `trial_count`."""
        trials = self.optuna.get_trials(deepcopy=False)
        numbers = [trial.number for trial in trials if trial.state == TrialState.RUNNING]
        if len(trials) < trial_count:
            numbers.append(len(trials))
        for number in numbers:
            claim = Claim(self.folder / _trial_name(number))
            is_new = number == len(trials)
            # The state is read again, since the trial's owner may have ended it just before we got the claim.
            if claim.file is not None and (is_new or not self._frozen(number).state.is_finished()):
                return self._ask(number, is_new), claim
            claim.release()
        return None

    def _frozen(self, number: int) -> FrozenTrial:
        return self.optuna.get_trials(deepcopy=False)[number]

    def _ask(self, number: int, is_new: bool) -> optuna.Trial:
        """Return a trial with a value for each setting. One that was cut off keeps its values."""
        seed = (self._base.config.seed + number) % 2**32
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            # The liar keeps trials that run side by side from trying the same place.
            self.optuna.sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
        if is_new:
            trial = self.optuna.ask()
        else:
            trial = optuna.Trial(self.optuna, self._frozen(number)._trial_id)
        for name, distribution in self._space.items():
            trial._suggest(name, distribution)
        return trial

    def _begin(self, trial: optuna.Trial, claim: Claim) -> None:
        name = _trial_name(trial.number)
        try:
            runs = self.plan_runs(name, trial.params, FIRST_TRIAL_SEED + trial.number, is_selection=True)
        except Exception as error:  # The user's code may refuse these values in any way.
            say(f"{name} failed: {error}")
            self._prune(trial, str(error))
            claim.release()
            return
        for run in runs:
            run.plan.refuse_other_run(run.folder, "--study-dir")
        self._advance(_ActiveTrial(trial, claim, runs))

    def _advance(self, active: _ActiveTrial) -> None:
        """Queue the trial's first run that has no score. If all have one, complete the trial."""
        for index, run in enumerate(active.runs):
            if run.score() is None:
                on_end = partial(self._end_run, active, index)
                should_stop = partial(self._should_stop, active, index)
                self._follow_ups.append(Job(run, active.claim, on_end, should_stop))
                return
            self._report_progress(active, index)
        self.optuna.tell(active.trial, self.score(active.runs))
        active.claim.release()

    def _end_run(self, active: _ActiveTrial, index: int, outcome: Outcome) -> None:
        self.refuse_changed_data(active.runs[index], active.trial.params)
        if outcome == Outcome.SCORED:
            self._advance(active)
            return
        self._report_progress(active, index)
        if outcome == Outcome.LOST:
            self.has_lost_runs = True
        elif outcome == Outcome.FAILED:
            self._prune(active.trial, f"see {active.runs[index].log.name}")
        else:
            self._prune(active.trial, error=None)
        active.claim.release()

    def _prune(self, trial: optuna.Trial, error: str | None) -> None:
        """End a trial as pruned, even if it failed. TPE would ignore a failed trial, and try there again."""
        if error is not None:
            trial.set_user_attr(ERROR_KEY, error)
        self.optuna.tell(trial, state=TrialState.PRUNED)

    def _should_stop(self, active: _ActiveTrial, index: int) -> bool:
        has_new_stage = self._report_progress(active, index)
        return has_new_stage and active.trial.should_prune()

    def _report_progress(self, active: _ActiveTrial, index: int) -> bool:
        """Report a run's training return at each stage, plus the earlier runs' scores. Return whether any was new."""
        run = active.runs[index]
        reported = self._frozen(active.trial.number).intermediate_values
        earlier_scores = sum(self._normalize(earlier, earlier.score()) for earlier in active.runs[:index])
        has_new_stage = False
        for stage, training_return in enumerate(_returns_by_stage(run), start=index * STAGES + 1):
            if stage not in reported:
                active.trial.report(earlier_scores + self._normalize(run, training_return), stage)
                has_new_stage = True
        return has_new_stage

    def plan_runs(self, name: str, values: Mapping[str, Any], seed: int, is_selection: bool) -> list[PlannedRun]:
        """Plan a run with these values on each of the study's envs."""
        experiment = self._base.replace(**values, seed=seed)
        variants = {name: experiment}
        if self._envs:
            variants = {f"{name}-{safe_name(env)}": experiment.replace(env=env) for env in self._envs}
        runs = []
        for folder_name, variant in variants.items():
            runs.append(PlannedRun(plan_for_children(variant), RunFolder(self.folder / folder_name), is_selection))
        return runs

    def score(self, runs: Sequence[PlannedRun]) -> float | None:
        """Return the mean normalised score of one run on each env, or None if any has no score."""
        scores = []
        for run in runs:
            score = run.score()
            if score is None:
                return None
            scores.append(self._normalize(run, score))
        return fmean(scores)

    def _normalize(self, run: PlannedRun, score: Any) -> float:
        if not self._envs:
            return score
        return self._envs[run.plan.experiment.config.env].normalize(score)

    def is_over(self) -> bool:
        """Return whether no command has a trial under way."""
        return not self.optuna.get_trials(deepcopy=False, states=[TrialState.RUNNING])

    def best_trials(self, count: int) -> list[FrozenTrial]:
        """Return complete trials of different values, best first."""
        complete = self.optuna.get_trials(states=[TrialState.COMPLETE])
        by_values: dict[str, FrozenTrial] = {}
        for trial in sorted(complete, key=_rank, reverse=True):
            by_values.setdefault(repr(sorted(trial.params.items())), trial)
        return list(by_values.values())[:count]

    def importances(self) -> dict[str, float]:
        """Return how much each setting does to set the better trials apart (PED-ANOVA, arXiv:2304.10255)."""
        ended = [trial for trial in self.optuna.trials if trial.state.is_finished()]
        if len(ended) < 2:
            return {}
        # A pruned trial has no score, but it tells which values are bad. So each trial's rank stands for its score.
        ranked = optuna.create_study(direction="maximize")
        for rank, trial in enumerate(sorted(ended, key=_rank)):
            ranked.add_trial(optuna.create_trial(params=trial.params, distributions=trial.distributions, value=rank))
        complete_fraction = fmean(trial.state == TrialState.COMPLETE for trial in ended)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=min(complete_fraction, 0.5))
            return optuna.importance.get_param_importances(ranked, evaluator=evaluator)


def _data_of(record: RunRecord) -> dict[str, str]:
    """Return the known digests of a run's data and of its init_from weights."""
    facts = record.current_method
    digests: dict[str, str] = {}
    if facts["data"] != UNKNOWN:
        digests |= facts["data"]
    if facts["init_from"] not in (None, UNKNOWN):
        digests["init_from"] = facts["init_from"]
    return digests


def _trial_name(number: int) -> str:
    return f"trial-{number:04d}"


def _returns_by_stage(run: PlannedRun) -> list[float]:
    """Return the training return at each stage that a run has passed, except for its end."""
    try:
        steps, returns = run.folder.metrics.column("return_mean")
    except (InputError, RunError):
        return []
    if len(steps) == 0:
        return []
    steps_per_stage = run.plan.experiment.config.total_steps / STAGES
    passed = min(math.floor(steps[-1] / steps_per_stage), STAGES - 1)
    return [returns[steps.searchsorted(stage * steps_per_stage)] for stage in range(1, passed + 1)]


def _rank(trial: FrozenTrial) -> tuple[float, float]:
    """Return a sort key: failed trials, then pruned ones by how far they got, then complete ones by their score."""
    if trial.state == TrialState.COMPLETE:
        return math.inf, trial.value or 0
    if ERROR_KEY in trial.user_attrs:
        return -1, 0
    return max(trial.intermediate_values.items(), default=(0, 0))


# The search space


def parse_search_space(declared: Any, flags: Sequence[Sequence[str]], config: Config) -> SearchSpace:
    """Read a module's `search` and the --search flags. A flag replaces what the module declares for its setting."""
    if not isinstance(declared, Mapping):
        raise InputError(
            'A module\'s `search` must be a dict, as in {"learning_rate": "log:1e-5:1e-2", "epochs": [4, 10]}.'
        )
    axes = dict(declared)
    for words in flags:
        name, values = split_axis(words)
        axes[name] = values
    if not axes:
        raise InputError("Name what to search, as in: --search learning-rate log:1e-5:1e-2 --search epochs 4 10")
    if "seed" in axes:
        raise InputError("seed cannot be searched: each trial has its own.")
    return {name: _parse_distribution(name, values, config) for name, values in axes.items()}


def _parse_distribution(name: str, values: Any, config: Config) -> BaseDistribution:
    """Read two or more choices, or one range."""
    if not isinstance(values, list | tuple):
        values = [values]
    if len(values) > 1:
        if any(callable(value) for value in values):
            raise InputError(
                f"The choices for {name} must be strings that name the code, as in 'my_module:my_function'."
            )
        choices = [to_flag(parse_value(config, name, value)) for value in values]
        return CategoricalDistribution(list(dict.fromkeys(choices)))

    error = InputError(
        f"The search over {name} takes a range as LOW:HIGH or log:LOW:HIGH, or two or more choices. "
        "LOW must be below HIGH, and above 0 in a log range."
    )
    if not values:
        raise error
    text = str(values[0]).lower()
    is_log = text.startswith("log:")
    ends = text.removeprefix("log:").split(":")
    if len(ends) != 2:
        raise error
    low = parse_value(config, name, ends[0])
    high = parse_value(config, name, ends[1])
    are_numbers = type(low) in (int, float) and type(high) in (int, float)
    if not are_numbers or low >= high or (is_log and low <= 0):
        raise error
    if isinstance(low, int):
        return IntDistribution(low, high, log=is_log)
    return FloatDistribution(low, high, log=is_log)


# The storage


class _JournalLock:
    """A lock that the system frees. Optuna's own is a file, which a killed process leaves behind."""

    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._held = ExitStack()

    def acquire(self) -> bool:
        self._held.enter_context(locked(self._journal.with_name(f".{self._journal.name}.lock"), wait=True))
        self._drop_torn_line()
        return True

    def release(self) -> None:
        self._held.close()

    def _drop_torn_line(self) -> None:
        """Remove a last line that a full disk cut short."""
        with self._journal.open("rb") as file:
            file.seek(max(self._journal.stat().st_size - 1, 0))
            last_byte = file.read()
        if last_byte not in (b"", b"\n"):
            os.truncate(self._journal, self._journal.read_bytes().rfind(b"\n") + 1)


def _open_journal(path: Path) -> JournalStorage:
    return JournalStorage(JournalFileBackend(str(path), _JournalLock(path)))  # type: ignore[arg-type]


def _open_storage(folder: Path) -> JournalStorage:
    """Open the study's journal, which Optuna allows on a network file system."""
    upgrade_study(folder, STUDY_NAME, _open_journal)
    return _open_journal(folder / "study.journal")
