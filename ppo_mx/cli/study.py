"""An Optuna study in a folder: which trial comes next, which to stop early, and what came of each."""

import math
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, distribution_to_json
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import URL

from ppo_mx.cli.trials import Trial, probed
from ppo_mx.config.experiment import Experiment
from ppo_mx.errors import InputError, RunError
from ppo_mx.messages import say
from ppo_mx.run_folder.folder import RunFolder

# Far from the seeds that people choose, so that any of those is new to the search.
FIRST_TRIAL_SEED, FIRST_FINAL_SEED = 1_000_000, 2_000_000
STAGES, FIRST_JUDGED_STAGE = 10, 3
SECONDS_BETWEEN_LOOKS = 0.5


class Study:
    def __init__(self, folder: Path, base: Experiment, space: dict[str, BaseDistribution], prune: bool) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._folder, self._base, self._space = folder, base, space
        storage = optuna.storages.RDBStorage(str(URL.create("sqlite", database=str(folder / "study.db"))))
        pruner = optuna.pruners.MedianPruner(n_warmup_steps=FIRST_JUDGED_STAGE) if prune else optuna.pruners.NopPruner()
        self.optuna = optuna.create_study(
            storage=storage, study_name="ppo_mx", direction="maximize", pruner=pruner, load_if_exists=True
        )
        described = {name: distribution_to_json(distribution) for name, distribution in space.items()}
        if self.optuna.user_attrs.get("space", described) != described:
            raise InputError(f"{folder} holds a search over other ranges. Choose another --study-dir.")
        self.optuna.set_user_attr("space", described)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            # The liar keeps trials that run side by side from trying the same place.
            seed = (base.config.seed + len(self.optuna.trials)) % 2**32
            self.optuna.sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
        self._running: dict[str, optuna.Trial] = {}
        self._stages: dict[str, int] = {}
        self._last_looks: dict[str, float] = {}
        self._pruned: set[str] = set()

    def trials(self, count: int) -> Iterator[Trial]:
        """First those that were cut off, and then new ones until there are `count`."""
        unfinished = self.optuna.get_trials(states=[TrialState.RUNNING])
        while unfinished or len(self.optuna.get_trials(deepcopy=False)) < count:
            asked = optuna.Trial(self.optuna, unfinished.pop(0)._trial_id) if unfinished else self.optuna.ask()
            values = {name: asked._suggest(name, distribution) for name, distribution in self._space.items()}
            name = f"trial-{asked.number:04d}"
            try:
                trial = self.trial(name, values, FIRST_TRIAL_SEED + asked.number)
            except Exception as fault:  # The user's code may refuse these values in any way.
                say(f"{name} failed: {fault}")
                asked.set_user_attr("fault", str(fault))
                self.optuna.tell(asked, state=TrialState.FAIL)
                continue
            self._running[name] = asked
            self._stages[name] = max(self.optuna.trials[asked.number].intermediate_values, default=0)
            yield trial

    def trial(self, name: str, values: dict[str, Any], seed: int) -> Trial:
        experiment, _ = probed(self._base.replace(**values, seed=seed))
        return Trial(name, experiment, RunFolder(self._folder / name))

    def _report(self, trial: Trial) -> None:
        """The training return at each tenth of the run that has gone by."""
        with suppress(InputError, RunError):
            steps, returns = trial.folder.metrics.column("return_mean")
            stage_steps = trial.experiment.config.total_steps / STAGES
            reached = min(math.floor(steps[-1] / stage_steps), STAGES - 1) if len(steps) else 0
            for stage in range(self._stages[trial.label] + 1, reached + 1):
                self._running[trial.label].report(returns[steps.searchsorted(stage * stage_steps)], stage)
                self._stages[trial.label] = stage

    def should_stop(self, trial: Trial) -> bool:
        if time.monotonic() < self._last_looks.get(trial.label, 0) + SECONDS_BETWEEN_LOOKS:
            return False
        self._last_looks[trial.label], stage = time.monotonic(), self._stages[trial.label]
        self._report(trial)
        if self._stages[trial.label] > stage and self._running[trial.label].should_prune():
            self._pruned.add(trial.label)
        return trial.label in self._pruned

    def record(self, trial: Trial) -> None:
        self._report(trial)
        asked, score = self._running.pop(trial.label), trial.score()
        if score is not None:
            self.optuna.tell(asked, score)
        elif trial.label in self._pruned:
            self.optuna.tell(asked, state=TrialState.PRUNED)
        else:
            asked.set_user_attr("fault", f"see {trial.log.name}")
            self.optuna.tell(asked, state=TrialState.FAIL)

    def best(self, count: int) -> list[FrozenTrial]:
        """Finished trials of different values, best first."""
        distinct: dict[str, FrozenTrial] = {}
        for trial in sorted(
            self.optuna.get_trials(states=[TrialState.COMPLETE]), key=lambda trial: -(trial.value or 0)
        ):
            distinct.setdefault(repr(sorted(trial.params.items())), trial)
        return list(distinct.values())[:count]

    def importances(self) -> dict[str, float]:
        """Each setting's share in what sets the better half of the trials apart (PED-ANOVA, arXiv:2304.10255)."""
        ended = self.optuna.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])
        worst = min(trial.value or 0 for trial in self.best(len(ended)))
        ranked = optuna.create_study(direction="maximize")
        for trial in ended:  # A pruned trial tells which values are bad.
            value = trial.value if trial.state == TrialState.COMPLETE else worst - 1
            ranked.add_trial(optuna.create_trial(params=trial.params, distributions=trial.distributions, value=value))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.5)
            return optuna.importance.get_param_importances(ranked, evaluator=evaluator) if len(ended) > 1 else {}
