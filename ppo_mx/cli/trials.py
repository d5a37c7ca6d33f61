"""Training and scoring many runs, each in a process and on cores of its own. `sweep` and `tune` share this.

Any number of commands may work in one folder. Each locks a run before it trains it.
"""

import enum
import errno
import json
import os
import signal
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from ppo_mx import api
from ppo_mx.analysis.runs import Run
from ppo_mx.analysis.scores import final_score
from ppo_mx.cli.program import explaining_errors
from ppo_mx.config import Config, references
from ppo_mx.config.experiment import Experiment
from ppo_mx.envs.probe import EnvDescription
from ppo_mx.errors import InputError, WriteError, exit_status
from ppo_mx.messages import say
from ppo_mx.parallel.children import STOP_SIGNALS, python_command, start_child
from ppo_mx.parallel.hardware import core_count, share_of_cores, visible_gpus
from ppo_mx.parallel.ranks import launched_ranks
from ppo_mx.run.identity import probed
from ppo_mx.run_folder.files import locked, write_atomically, writing
from ppo_mx.run_folder.folder import LOCK, RunFolder
from ppo_mx.run_folder.score_files import SCORE

KILLED = {exit_status(KeyboardInterrupt()), -signal.SIGKILL, *(-number for number in STOP_SIGNALS)}
MOST_KILLS = 3  # A run that is always killed probably needs more memory than there is.


class Outcome(enum.Enum):
    SCORED = enum.auto()
    FAILED = enum.auto()
    STOPPED = enum.auto()
    LOST = enum.auto()
    """To a full disk or the like, which says nothing of its settings."""


class Lane(NamedTuple):
    """Where one run at a time is trained."""

    cores: list[int]
    gpus: list[str]


Work = Generator[None, None, Any]
"""It yields while a process of its own is running."""


def ready_for_trials(experiment: Experiment) -> tuple[Experiment, EnvDescription]:
    experiment, env = probed(experiment)
    for reference in experiment.unsaved_references():
        raise InputError(
            f"No module has {references.display_name(reference)} at its top level, so trials cannot find it."
        )
    return experiment, env


def claim(path: Path) -> AbstractContextManager[IO[bytes] | None]:
    return locked(path.parent / ".claims" / path.name, wait=False)


def taking_turns(folder: Path) -> AbstractContextManager[Any]:
    """For a short while, in which no other command changes the folder's shared files."""
    return locked(folder / LOCK, wait=True)


@dataclass(frozen=True, eq=False)
class Trial:
    experiment: Experiment
    folder: RunFolder

    @property
    def log(self) -> Path:
        return self.folder.path.with_name(f"{self.folder.path.name}.log")

    def score(self) -> float | None:
        """None until the run has finished and its last checkpoint has been evaluated."""
        score = final_score(Run.read(self.folder)) if self.folder.checkpoints.steps() else None
        return score.value if score else None

    def run(self, lane: Lane, held: IO[bytes], should_stop: Callable[[], bool] = lambda: False) -> Work:
        """Return the Outcome. The process shares the claim that is `held`, so that lasts until both have gone."""
        folder, name = self.folder, self.folder.path.name
        command = python_command(f"from {__name__} import serve; serve({str(folder.path)!r})")
        gpus = {"CUDA_VISIBLE_DEVICES": ",".join(lane.gpus)} if lane.gpus else {}
        for _ in range(MOST_KILLS):
            say(f"{'Resuming' if folder.holds_run else 'Training'} {name}")
            if not folder.holds_run:
                with folder.lock():
                    folder.write_experiment(self.experiment.to_data(), self.experiment.code)
            with writing(self.log), self.log.open("ab") as log:
                process = start_child(command, gpus, stdout=log, stderr=log, pass_fds=[held.fileno()])
            try:
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(process.pid, lane.cores)
                while process.poll() is None:
                    if should_stop():
                        say(f"{name} is stopped early.")
                        return Outcome.STOPPED
                    yield
            finally:
                process.terminate()
                process.wait()
            if (score := self.score()) is not None:
                say(f"{name} scored {score:.2f}")
                return Outcome.SCORED
            if process.returncode not in KILLED:
                break
        say(f"{name} failed with status {process.returncode}. See {self.log}")
        return Outcome.LOST if process.returncode == os.EX_TEMPFAIL else Outcome.FAILED


class Queue:
    """Trials, of which this command trains those that no other has taken."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        self.pending = [trial for trial in trials if trial.score() is None]
        """Afterwards, those that other commands are training."""
        self.outcomes: dict[Trial, Outcome] = {}

    def work(self, lane: Lane) -> Work:
        position = 0
        while position < len(self.pending):
            trial, position = self.pending[position], position + 1
            with claim(trial.folder.path) as held:
                if held:
                    self.pending.remove(trial)
                    self.outcomes[trial] = (
                        (yield from trial.run(lane, held)) if trial.score() is None else Outcome.SCORED
                    )
                    position = 0  # A command may have died meanwhile, and freed its runs.


def job_count(wanted: int | None, configs: Sequence[Config]) -> int:
    if launched_ranks() > 1:
        raise InputError(
            "This command starts processes of its own. Run it without mpiexec, and use --jobs or --workers."
        )
    if wanted is not None and not 1 <= wanted <= 4096:
        raise InputError("--jobs must lie between 1 and 4,096.")
    return wanted or max(core_count() // max((config.workers or 1) * (config.threads or 1) for config in configs), 1)


def lanes(jobs: int) -> Iterator[Lane]:
    """Each sees all GPUs, but another one first."""
    gpus = visible_gpus()
    for index in range(jobs):
        first = index * max(len(gpus) // jobs, 1) % max(len(gpus), 1)
        yield Lane(share_of_cores(index, jobs), gpus[first:] + gpus[:first])


def work_side_by_side(work: Callable[[Lane], Work], jobs: int) -> None:
    """An interrupt stops every run, once it has saved."""
    going = [work(lane) for lane in lanes(jobs)]
    try:
        while going := [each for each in going if next(each, "done") != "done"]:
            time.sleep(0.05)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Interrupted. Run the same command again to go on.") from None
    finally:
        for each in going:
            each.close()


def serve(run: str) -> None:
    """The life of a trial's process."""
    with explaining_errors():
        try:
            if not Run.read(RunFolder(run)).is_finished:
                api.resume(run)
            write_atomically(Path(run, SCORE), json.dumps(api.evaluate(run)).encode())
        except (WriteError, OSError) as fault:
            if isinstance(fault, OSError) and fault.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            with suppress(OSError):  # The log lies on the same disk.
                say(f"error: {fault}")
            os._exit(os.EX_TEMPFAIL)
