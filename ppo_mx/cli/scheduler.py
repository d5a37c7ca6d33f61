"""Training and scoring many runs, each in a child process on cores of its own. `sweep` and `tune` share this.

Any number of commands may work in one folder. Each claims a run before it trains it.
"""

import enum
import errno
import json
import os
import re
import signal
import socket
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ppo_mx import api
from ppo_mx.analysis.runs import Run, final_score
from ppo_mx.config import Config, references
from ppo_mx.config.experiment import Experiment
from ppo_mx.errors import InputError, RunError, WriteError, say
from ppo_mx.parallel.children import STOP_SIGNALS, Child, ChildDied
from ppo_mx.parallel.hardware import core_count, share_of_cores, visible_gpus
from ppo_mx.parallel.ranks import launched_ranks
from ppo_mx.run.planning import RunPlan, plan_run
from ppo_mx.run_folder.files import has_local_locks, locked, write_atomically, writing
from ppo_mx.run_folder.folder import LOCK, SCORE, RunFolder

MAX_RUNS = 10_000
MAX_JOBS = 4096
MAX_ATTEMPTS = 3  # A run that is always killed probably needs more memory than there is.
SECONDS_BETWEEN_CHECKS = 0.5
HOST = ".host"


class Outcome(enum.Enum):
    """How a job ended."""

    SCORED = enum.auto()
    FAILED = enum.auto()
    STOPPED = enum.auto()
    LOST = enum.auto()
    """To a full disk or the like, which says nothing of the run's settings."""


class Slot(NamedTuple):
    """The cores and GPUs on which one run at a time is trained."""

    cores: list[int]
    gpus: list[str]


@dataclass(frozen=True, eq=False)
class PlannedRun:
    """A run of a sweep or a study. Its folder may not exist yet."""

    plan: RunPlan
    folder: RunFolder
    is_selection: bool = False

    @property
    def name(self) -> str:
        return self.folder.path.name

    @property
    def log(self) -> Path:
        return self.folder.path.with_name(f"{self.name}.log")

    def score(self) -> float | None:
        """Return the final score, or None until the run has finished and been evaluated."""
        if not self.folder.checkpoints.steps():
            return None
        return final_score(Run.read(self.folder))


class Claim:
    """A lock that keeps other commands from training a run. `file` is None if another has it."""

    def __init__(self, run_path: Path) -> None:
        self._stack = ExitStack()
        self.file = self._stack.enter_context(locked(run_path.parent / ".claims" / run_path.name, wait=False))

    def release(self) -> None:
        self._stack.close()


@dataclass
class Job:
    """A claimed run, and what its owner wants to be asked and told."""

    run: PlannedRun
    claim: Claim
    on_end: Callable[[Outcome], None]
    should_stop: Callable[[], bool] = lambda: False
    attempts: int = 0
    is_stopping: bool = False


class Queue:
    """A fixed list of runs, of which this command trains those that no other has claimed.

    Attributes:
        pending: The runs that this command has not taken. At the end, other commands are training them.
        outcomes: How each of this command's jobs ended.
    """

    def __init__(self, runs: Sequence[PlannedRun], folder_flag: str) -> None:
        for folder in {run.folder.path.parent for run in runs}:
            _refuse_unshared_locks(folder)
        for run in runs:
            run.plan.refuse_other_run(run.folder, folder_flag)
        self.pending = [run for run in runs if run.score() is None]
        self.outcomes: list[Outcome] = []

    def next_job(self) -> Job | None:
        """Claim the first run that is free. A command that has died has freed its runs."""
        for run in list(self.pending):
            claim = Claim(run.folder.path)
            if claim.file is not None:
                self.pending.remove(run)
                if run.score() is None:
                    return Job(run, claim, on_end=partial(self._end, claim))
            claim.release()
        return None

    def _end(self, claim: Claim, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        claim.release()


class _Attempt(NamedTuple):
    job: Job
    slot: Slot
    child: Child


def run_jobs(next_job: Callable[[], Job | None], slot_count: int) -> None:
    """Keep the slots busy until `next_job` has no more. An interrupt stops every run, once it has saved.

    The pool's threads only wait for children. All else happens in this thread, since planning a run calls user code.
    """
    free_slots = make_slots(slot_count)
    running: dict[futures.Future[None], _Attempt] = {}
    pool = futures.ThreadPoolExecutor(slot_count)

    def start(job: Job, slot: Slot) -> None:
        child = _start_child(job, slot)
        running[pool.submit(child.result)] = _Attempt(job, slot, child)

    try:
        while True:
            while free_slots:
                job = next_job()
                if job is None:
                    break
                start(job, free_slots.pop(0))
            if not running:
                return
            ended, _ = futures.wait(running, SECONDS_BETWEEN_CHECKS, futures.FIRST_COMPLETED)
            for future in ended:
                job, slot, _ = running.pop(future)
                outcome = _outcome_of(job, future.exception())
                if outcome is None:
                    start(job, slot)
                else:
                    free_slots.append(slot)
                    job.on_end(outcome)
            for job, _, child in running.values():
                if not job.is_stopping and job.should_stop():
                    job.is_stopping = True
                    child.process.terminate()
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Interrupted. Run the same command again to continue.") from None
    finally:
        _stop_all(running, pool)


def _stop_all(running: dict[futures.Future[None], _Attempt], pool: futures.Executor) -> None:
    """Ask the children to save and stop, and wait for them. A second interrupt kills them."""
    try:
        for attempt in running.values():
            attempt.child.process.terminate()
        futures.wait(running)
    finally:
        for attempt in running.values():
            attempt.child.process.kill()
            attempt.job.claim.release()
        pool.shutdown()


def _start_child(job: Job, slot: Slot) -> Child:
    """Start or resume a job's run. The child inherits the claim, which thus lasts until both processes are gone."""
    run = job.run
    job.attempts += 1
    if run.folder.holds_run:
        say(f"Resuming {run.name}")
    else:
        say(f"Training {run.name}")
        run.plan.create(run.folder, is_selection=run.is_selection)
    variables = {}
    if slot.gpus:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(slot.gpus)
    assert job.claim.file is not None
    inherited = [job.claim.file.fileno()]
    with writing(run.log), run.log.open("ab") as log:
        child = Child(
            _train_and_score, run.folder.path, variables=variables, stdout=log, stderr=log, pass_fds=inherited
        )
    with suppress(ProcessLookupError):
        os.sched_setaffinity(child.process.pid, slot.cores)
    return child


def _train_and_score(path: Path) -> None:
    """Train a run to its end and write its score.json. This is what a job's child process does."""
    try:
        if RunFolder(path).read_record().status != "finished":
            api.resume(path)
        write_atomically(path / SCORE, json.dumps(api.evaluate(path)).encode())
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise WriteError(str(error)) from None
        raise


def _outcome_of(job: Job, error: BaseException | None) -> Outcome | None:
    """Say how a job's child ended. Return None if it was killed and should be started again."""
    run = job.run
    if job.is_stopping:
        say(f"{run.name} was stopped early.")
        return Outcome.STOPPED
    score = run.score()
    if score is not None:
        say(f"{run.name} scored {score:.2f}")
        return Outcome.SCORED
    if _was_killed(error) and job.attempts < MAX_ATTEMPTS:
        return None

    error = error or RunError("The run ended without a score of its last weights.")
    with suppress(OSError), run.log.open("a", encoding="utf-8") as log:  # The disk may be full.
        print(f"error: {error}", file=log)
    say(f"{run.name} failed. See {run.log}")
    if isinstance(error, WriteError):
        return Outcome.LOST
    return Outcome.FAILED


def _was_killed(error: BaseException | None) -> bool:
    if isinstance(error, ChildDied):
        return -error.status in (signal.SIGKILL, *STOP_SIGNALS)
    return isinstance(error, KeyboardInterrupt)


def count_slots(jobs: int | None, configs: Sequence[Config]) -> int:
    """Return how many runs to train at a time: `--jobs`, or else as many as the cores can hold."""
    if launched_ranks() > 1:
        raise InputError(
            "This command starts processes of its own. Run it without mpiexec, and use --jobs or --workers."
        )
    if jobs is None:
        cores_per_run = max((config.workers or 1) * (config.threads or 1) for config in configs)
        return max(core_count() // cores_per_run, 1)
    if not 1 <= jobs <= MAX_JOBS:
        raise InputError(f"--jobs must lie between 1 and {MAX_JOBS:,}.")
    return jobs


def make_slots(count: int) -> list[Slot]:
    """Divide the cores among slots. Each slot sees all GPUs, but another one first."""
    gpus = visible_gpus()
    gpus_per_slot = max(len(gpus) // count, 1)
    slots = []
    for index in range(count):
        first = index * gpus_per_slot % max(len(gpus), 1)
        slots.append(Slot(share_of_cores(index, count), gpus[first:] + gpus[:first]))
    return slots


def plan_for_children(experiment: Experiment) -> RunPlan:
    """Plan a run that a child process will train from its folder, which takes code that a file holds."""
    plan = plan_run(experiment)
    unsaved = plan.experiment.unsaved_references()
    if unsaved:
        name = references.display_name(unsaved[0])
        raise InputError(
            f"{name} is not defined at the top level of a module, so the runs' processes cannot import it."
        )
    return plan


def folder_lock(folder: Path) -> AbstractContextManager[Any]:
    """Return a lock to hold briefly, while no other command may change the folder's shared files."""
    _refuse_unshared_locks(folder)
    return locked(folder / LOCK, wait=True)


def _refuse_unshared_locks(folder: Path) -> None:
    """Where locks do not reach other hosts, give the folder to the first host that uses it, and refuse any other."""
    if not has_local_locks(folder):
        return
    mark = folder / HOST
    host = socket.gethostname()
    with writing(mark):
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            mark.symlink_to(host)  # A link is made with its content in one step, also over a network.
        owner = str(mark.readlink())
    if owner != host:
        raise InputError(
            f"{folder} is used from {owner}, and its file system does not share locks between hosts, so both would "
            f"train the same runs. Use a file system that does. Or, if nothing runs on {owner} now, delete {mark}."
        )


def safe_name(text: str) -> str:
    """Replace the characters that do not belong in a folder's name."""
    return re.sub(r"[^a-zA-Z0-9_=.,+-]", "-", text)
