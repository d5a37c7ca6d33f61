"""Training and scoring many runs, each in a process and on cores of its own. `sweep` and `tune` share this."""

import copy
import dataclasses
import json
import os
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppo_mx import api
from ppo_mx.cli.program import explaining_faults
from ppo_mx.config import Config, references
from ppo_mx.config.experiment import Experiment, with_defaults
from ppo_mx.config.kinds import as_typed
from ppo_mx.envs.probe import EnvDescription, probe_env
from ppo_mx.errors import InputError
from ppo_mx.messages import say
from ppo_mx.parallel.children import python_command, start_child
from ppo_mx.parallel.hardware import core_count, share_of_cores
from ppo_mx.parallel.ranks import launched_ranks
from ppo_mx.run.resources import refuse_oversized_rollout
from ppo_mx.run_folder.files import write_atomically, writing
from ppo_mx.run_folder.folder import SCORE, RunFolder

MAY_CHANGE = {"module_files", "workers", "threads"}  # between one call of a command and the next


def identity(settings: Mapping[str, Any], code_digest: str) -> dict[str, Any]:
    kept = {name: value for name, value in with_defaults(settings).items() if name not in MAY_CHANGE}
    return kept | {"code": code_digest or None}


def refuse_other_run(folder: RunFolder, experiment: Experiment, flag: str) -> None:
    if folder.holds_run:
        saved = identity(folder.read_settings(), folder.code_digest)
        for name, value in identity(experiment.to_data(), experiment.code.digest).items():
            if saved.get(name, value) != value:
                change = f"{name} {as_typed(saved[name])}, not {as_typed(value)}"
                change = "other code: one of your files has changed" if name == "code" else change
                raise InputError(f"{folder.path} has {change}. Choose another {flag}.")


def probed(experiment: Experiment) -> tuple[Experiment, EnvDescription]:
    """Checked, and with all the code that it needs in memory, where later edits cannot reach it."""
    code = copy.copy(experiment.code)
    code.files = dict(code.files)
    experiment = dataclasses.replace(experiment, code=code).settled()
    with code.in_use():
        env = probe_env(experiment)
    refuse_oversized_rollout(experiment.config, env.spaces.observations)
    for reference in experiment.unsaved_references():
        raise InputError(
            f"No module has {references.display_name(reference)} at its top level, so trials cannot find it."
        )
    return experiment, env


@dataclass(frozen=True)
class Trial:
    label: str
    """The same for each seed of the same settings."""
    experiment: Experiment
    folder: RunFolder

    @property
    def log(self) -> Path:
        return self.folder.path.with_name(f"{self.folder.path.name}.log")

    def score(self) -> float | None:
        """None until the run has ended and its last checkpoint has been evaluated."""
        score = self.folder.read_score() if self.folder.checkpoints.steps() else None
        return score["mean_return"] if score else None

    def refuse_other_run(self, flag: str) -> None:
        refuse_other_run(self.folder, self.experiment, flag)


def job_count(wanted: int | None, configs: Sequence[Config]) -> int:
    if launched_ranks() > 1:
        raise InputError(
            "This command starts processes of its own. Run it without mpiexec, and use --jobs or --workers."
        )
    if wanted is not None and not 1 <= wanted <= 4096:
        raise InputError("--jobs must lie between 1 and 4,096.")
    return wanted or max(core_count() // max((config.workers or 1) * (config.threads or 1) for config in configs), 1)


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    with RunFolder(folder).lock():
        try:
            yield
        except KeyboardInterrupt:
            raise KeyboardInterrupt("Interrupted. Run the same command again to go on.") from None


def run_trials(
    trials: Iterator[Trial],
    jobs: int,
    should_stop: Callable[[Trial], bool] = lambda trial: False,
    on_end: Callable[[Trial], None] = lambda trial: None,
) -> None:
    """A trial that fails is reported and left without a score. An interrupt stops them all, once they have saved."""

    def lane(cores: list[int]) -> Generator[bool, None, None]:
        for trial in trials:
            yield from _run(trial, cores, should_stop)
            on_end(trial)

    lanes = [lane(share_of_cores(index, jobs)) for index in range(jobs)]
    try:
        while lanes := [each for each in lanes if next(each, False)]:
            time.sleep(0.05)
    finally:
        for each in lanes:
            each.close()


def _run(trial: Trial, cores: list[int], should_stop: Callable[[Trial], bool]) -> Generator[bool, None, None]:
    """Yield while it is running."""
    folder, name = trial.folder, trial.folder.path.name
    say(f"{'Resuming' if folder.holds_run else 'Training'} {name}")
    if not folder.holds_run:
        with folder.lock():
            folder.write_experiment(trial.experiment.to_data(), trial.experiment.code)
    command = python_command(f"from {__name__} import serve; serve({str(folder.path)!r})")
    with writing(trial.log), trial.log.open("ab") as log:
        process = start_child(command, stdout=log, stderr=log)
    try:
        with suppress(ProcessLookupError):
            os.sched_setaffinity(process.pid, cores)
        while process.poll() is None:
            if should_stop(trial):
                say(f"{name} is stopped early.")
                return
            yield True
    finally:
        process.terminate()
        process.wait()
    if (score := trial.score()) is None:
        say(f"{name} failed with status {process.returncode}. See {trial.log}")
    else:
        say(f"{name} scored {score:.2f}")


def serve(run: str) -> None:
    """The life of a trial's process."""
    with explaining_faults():
        api.resume(run)
        write_atomically(Path(run, SCORE), json.dumps(api.evaluate(run)).encode())
