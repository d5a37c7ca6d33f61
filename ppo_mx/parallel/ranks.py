"""The MPI processes that train one run together, and every exchange between them.

A single process is `ALONE`, whose collectives return their input, so the algorithm has one code path.
"""

import os
import socket
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import metadata
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import numpy as np
import psutil

from ppo_mx.errors import Diverged, InputError, RunError, require_extra
from ppo_mx.parallel.children import SRUN_TASKS
from ppo_mx.parallel.hardware import core_count, share_of_cores

T = TypeVar("T")

# MPICH's default launcher listens on every network interface. This one only forks.
LOCAL_LAUNCHER = "mpiexec.gforker"
# Each rank would listen too, through whichever of its two transports MPICH picks.
SHARED_MEMORY_ONLY = {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}


class _Call(NamedTuple):
    """The point that a rank has reached in a user's code."""

    name: str
    arguments_digest: str


END_OF_BLOCK = _Call("the function's end", "")


def launched_ranks() -> int:
    """Return how many processes an MPI launcher says that it started, or 0 if there is no launcher."""
    names = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"]
    if "PMIX_RANK" in os.environ:
        names += [SRUN_TASKS, "SLURM_NTASKS"]
    counts = [int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()]
    if not counts:
        return 0
    # One task of a scheduler is only a place to run, in which we may start workers of our own.
    if counts[0] == 1 and any(name.startswith("SLURM_") for name in os.environ):
        return 0
    return counts[0]


def speaks_for_job() -> bool:
    """Return whether this process prints results and shared errors. Under mpiexec only the first rank does."""
    names = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK")
    return launched_ranks() < 2 or all(os.environ.get(name, "0") == "0" for name in names)


def split_evenly(total: int, parts: int) -> list[range]:
    """Return consecutive ranges that cover `total` items, the longer ones first."""
    size, extra = divmod(total, parts)
    starts = [part * size + min(part, extra) for part in range(parts + 1)]
    return [range(starts[part], starts[part + 1]) for part in range(parts)]


class Ranks:
    """This process's place among the ranks. Every rank must make the same collective calls in the same order."""

    def __init__(self, communicator: Any = None) -> None:
        self._communicator = communicator
        self.index = 0
        self.count = 1
        if communicator is not None:
            self.index = communicator.rank
            self.count = communicator.size
        self._shared_error: BaseException | None = None
        self._failed_inside_collective = False

    @classmethod
    def of_mpi_job(cls) -> "Ranks":
        """Join the processes that a launcher has started."""
        cannot_join = InputError(
            f"A launcher started {launched_ranks()} tasks, but mpi4py's MPI library cannot join them into one job. "
            "Use that library's own mpiexec or `srun --mpi=pmi2`, or `pip uninstall mpich` to use the cluster's MPI."
        )
        if "PMI_SIZE" not in os.environ and any(metadata.distributions(name="mpich")):
            raise cannot_join  # Under another launcher, that wheel aborts or runs alone.
        if any(process.name() == LOCAL_LAUNCHER for process in psutil.Process().parents()):
            os.environ.update(SHARED_MEMORY_ONLY)
        from mpi4py import MPI

        if MPI.COMM_WORLD.size != launched_ranks():
            raise cannot_join
        return cls(MPI.COMM_WORLD)

    @property
    def is_leader(self) -> bool:
        return self.index == 0

    def share(self, total: int) -> range:
        """Return this rank's shard of `total` items."""
        return split_evenly(total, self.count)[self.index]

    # Collectives on numbers

    def sum(self, values: Any) -> np.ndarray:
        """Return the sum over all ranks, in float64."""
        total = np.array(values, dtype=np.float64)
        if self._communicator is not None:
            self._communicator.Allreduce(total.copy(), total)
        return total

    def sum_by_name(self, values: dict[str, float]) -> dict[str, float]:
        """Return each number's sum over all ranks, which must give the same names in the same order."""
        if self._communicator is None:
            return values
        totals = self.sum(list(values.values()))
        return dict(zip(values, totals.tolist(), strict=True))

    def mean_by_name(self, values: dict[str, float]) -> dict[str, float]:
        """Return each number's mean over the ranks that have it. A number on which they agree is not rounded."""
        by_name: dict[str, list[float]] = {}
        for part in self.gather(values):
            for name, value in part.items():
                by_name.setdefault(name, []).append(value)
        means = {}
        for name, numbers in by_name.items():
            means[name] = numbers[0]
            if len(set(numbers)) > 1:
                means[name] = fmean(numbers)
        return means

    def sum_own_span(self, vector: np.ndarray, spans: Sequence[range]) -> None:
        """Replace this rank's span of a vector by that span's sum over all ranks. The spans cover the vector."""
        if self._communicator is not None:
            own = spans[self.index]
            total = np.empty(len(own), vector.dtype)
            self._communicator.Reduce_scatter(vector, total, [len(span) for span in spans])
            vector[own.start : own.stop] = total

    def exchange_spans(self, vector: np.ndarray, spans: Sequence[range]) -> None:
        """Fill a vector with each rank's own span of it."""
        if self._communicator is not None:
            from mpi4py import MPI

            self._communicator.Allgatherv(MPI.IN_PLACE, [vector, [len(span) for span in spans]])

    # Collectives on Python objects

    def gather(self, item: T) -> list[T]:
        """Return every rank's item, on every rank."""
        if self._communicator is None:
            return [item]
        return self._communicator.allgather(item)

    def gather_on_leader(self, item: T) -> list[T]:
        """Return every rank's item on the leader, and an empty list on the others. Items may be large."""
        if self._communicator is None:
            return [item]
        from mpi4py.util import pkl5

        communicator = pkl5.Intracomm(self._communicator)
        if not self.is_leader:
            communicator.gather(item)
            return []
        items: Any = communicator.gather(None)  # Sending the leader's own item would copy it.
        items[0] = item
        return items

    def scatter(self, items: list[T]) -> T:
        """Return this rank's item of the leader's list. The other ranks' lists are ignored."""
        if self._communicator is None:
            return items[0]
        if self.is_leader:
            return self._communicator.scatter(items)
        return self._communicator.scatter(None)

    def concatenate(self, items: list[T]) -> list[T]:
        """Return all ranks' items in one list, on every rank."""
        joined = []
        for part in self.gather(items):
            joined += part
        return joined

    # Sharing a host

    def on_this_host(self) -> list[int]:
        """Return the ranks that run on this host."""
        own_host = socket.gethostname()
        return [rank for rank, host in enumerate(self.gather(own_host)) if host == own_host]

    @contextmanager
    def own_cores(self) -> Iterator[int]:
        """Pin ranks that share cores to a part each, and yield how many cores this one may keep busy.

        Otherwise one rank's emulator thread wakes on another's core.
        """
        cores = sorted(os.sched_getaffinity(0))
        budget = core_count()
        places = self.gather((socket.gethostname(), cores))
        sharers = [rank for rank, place in enumerate(places) if place == places[self.index]]
        os.sched_setaffinity(0, share_of_cores(sharers.index(self.index), len(sharers)))
        try:
            yield max(budget // len(sharers), 1)
        finally:
            os.sched_setaffinity(0, cores)

    # Errors. If one rank raised alone, the others would wait in their next collective for ever.

    def sync_errors(self) -> AbstractContextManager[None]:
        """Raise any rank's error in this block on all ranks. Its collectives must lie within `assert_same_call`."""
        if self._communicator is None:
            return nullcontext()
        return self._sync_errors()

    @contextmanager
    def _sync_errors(self) -> Iterator[None]:
        outcome: BaseException | _Call = END_OF_BLOCK
        try:
            yield
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            if self.all_raised(error) or self._failed_inside_collective:
                raise
            if isinstance(error, InputError | RunError | KeyboardInterrupt):
                outcome = error
            else:  # Its traceback would be lost on the way to the other ranks.
                outcome = RunError(f"Worker {self.index} failed:\n{traceback.format_exc().rstrip()}")
        self._compare_outcomes(outcome)

    @contextmanager
    def assert_same_call(self, call: str, digest: str) -> Iterator[None]:
        """Guard collectives that a user's code sets off: all ranks must come to the same call and arguments."""
        if self._communicator is not None:
            self._compare_outcomes(_Call(call, digest))
        try:
            yield
        except BaseException as error:
            self._failed_inside_collective = not self.all_raised(error)
            raise

    def _compare_outcomes(self, outcome: BaseException | _Call) -> None:
        """Exchange each rank's error, or the call that it has reached. Raise on all unless all reached the same."""
        calls = []
        for rank, other in enumerate(self.gather(outcome)):
            if isinstance(other, InputError) and rank > 0:  # The cause may lie on that rank's host.
                raise self.shared(InputError(f"On worker {rank}: {other}"))
            if isinstance(other, BaseException):
                raise self.shared(other)
            calls.append(other)
        if len(set(calls)) == 1:
            return
        names = list(dict.fromkeys(call.name for call in calls))
        if len(names) == 1:
            difference = f"gave {names[0]} different arguments"
        else:
            difference = f"reached different points ({' and '.join(names)})"
        message = (
            f"The workers {difference}, but they must make the same calls and keep the same weights. "
            "Branch only on values that all workers share, such as those from learner.average and learner.rng."
        )
        raise self.shared(InputError(message))

    def shared(self, error: BaseException) -> BaseException:
        """Mark an error that every rank is about to raise, and return it."""
        if self._communicator is not None:
            self._shared_error = error
        return error

    def all_raised(self, error: BaseException) -> bool:
        """Return whether all ranks raised this error, so that collectives are still safe."""
        return self._communicator is None or error is self._shared_error or isinstance(error, Diverged)

    def abort(self, status: int) -> None:
        """End every rank at once, with this exit status."""
        self._communicator.Abort(status)


ALONE = Ranks()


def job_ranks() -> Ranks:
    """Return all ranks under mpiexec, or else ALONE. Call it before anything can fail, or the others wait for ever."""
    if launched_ranks() < 2:
        _refuse_unjoined_tasks()
        return ALONE
    require_extra("mpi", "Training under mpiexec")
    return Ranks.of_mpi_job()


def _refuse_unjoined_tasks() -> None:
    """Refuse to be one of several tasks of an srun with no MPI, each of which would train the same run alone."""
    tasks = os.environ.get(SRUN_TASKS, "")
    is_shell = "SLURM_PTY_PORT" in os.environ  # Under `srun --pty`, only one task runs what the user types.
    if tasks.isdecimal() and int(tasks) > 1 and not is_shell:
        raise InputError(
            f"srun started {tasks} tasks without MPI, so each would train alone. For one run, use `srun --mpi=pmi2`. "
            f"For a run in each task, use `ppo-mx sweep`, or give each its own seed and unset {SRUN_TASKS}."
        )
