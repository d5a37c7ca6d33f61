"""The processes that train one run together. Alone, every collective returns its input."""

import os
import socket
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import metadata
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
import psutil

from ppo_mx.errors import Diverged, InputError, RunError
from ppo_mx.extras import require_extra
from ppo_mx.parallel.hardware import core_count, share_of_cores

T = TypeVar("T")
END_OF_BLOCK = ("the function's end", "")

# MPICH's default launcher listens on every network interface. This one only forks.
LOCAL_LAUNCHER = "mpiexec.gforker"
# Each rank would listen too, through whichever of its two transports MPICH picks.
SHARED_MEMORY_ONLY = {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}


def launched_ranks() -> int:
    """How many processes an MPI launcher says that it started; 0 if there is none."""
    names = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"]
    if "PMIX_RANK" in os.environ:
        names += ["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"]
    count = next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), 0)
    # One task of a scheduler is only a place to run, in which we may start workers of our own.
    return 0 if count == 1 and any(name.startswith("SLURM_") for name in os.environ) else count


def speaks_for_job() -> bool:
    """Under mpiexec, only the first rank prints results and the faults that all ranks share."""
    names = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK")
    return launched_ranks() < 2 or all(os.environ.get(name, "0") == "0" for name in names)


class Ranks:
    """Every rank must make the same collective calls in the same order."""

    def __init__(self, communicator: Any = None) -> None:
        self._communicator = communicator
        self.index: int = communicator.rank if communicator else 0
        self.count: int = communicator.size if communicator else 1
        self._shared_fault: BaseException | None = None
        self._is_out_of_step = False

    @classmethod
    def of_mpi_job(cls) -> "Ranks":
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
        """This rank's part of `total` items."""
        return split_evenly(total, self.count)[self.index]

    def sum(self, values: Any) -> np.ndarray:
        total = np.array(values, dtype=np.float64)
        if self._communicator:
            self._communicator.Allreduce(total.copy(), total)
        return total

    def sum_by_name(self, values: dict[str, float]) -> dict[str, float]:
        return (
            dict(zip(values, self.sum(list(values.values())).tolist(), strict=True)) if self._communicator else values
        )

    def mean_by_name(self, values: dict[str, float]) -> dict[str, float]:
        """Over the ranks that have each name. A number on which they agree stays as it is."""
        each = self.gather(values)
        found = {name: [part[name] for part in each if name in part] for part in each for name in part}
        return {name: numbers[0] if len(set(numbers)) == 1 else fmean(numbers) for name, numbers in found.items()}

    def sum_own_span(self, vector: np.ndarray, spans: Sequence[range]) -> None:
        """Replace this rank's span of a vector by that span's sum over all ranks. The spans cover the vector."""
        if self._communicator:
            own = spans[self.index]
            total = np.empty(len(own), vector.dtype)
            self._communicator.Reduce_scatter(vector, total, [len(span) for span in spans])
            vector[own.start : own.stop] = total

    def exchange_spans(self, vector: np.ndarray, spans: Sequence[range]) -> None:
        """Fill a vector with each rank's own span of it."""
        if self._communicator:
            from mpi4py import MPI

            self._communicator.Allgatherv(MPI.IN_PLACE, [vector, [len(span) for span in spans]])

    def gather(self, item: T) -> list[T]:
        """Every rank's item, on every rank."""
        return self._communicator.allgather(item) if self._communicator else [item]

    def gather_on_leader(self, item: T) -> list[T]:
        """Every rank's item on the leader, and nothing on the others. Frames are large, so only arrivals are copied."""
        if not self._communicator:
            return [item]
        from mpi4py.util import pkl5

        parts = pkl5.Intracomm(self._communicator).gather(None if self.is_leader else item)
        return [item, *parts[1:]] if parts else []

    def scatter(self, items: list[T]) -> T:
        """This rank's item of the leader's list."""
        return self._communicator.scatter(items if self.is_leader else None) if self._communicator else items[0]

    def concatenate(self, items: list[T]) -> list[T]:
        return [item for part in self.gather(items) for item in part]

    def on_this_host(self) -> list[int]:
        return [rank for rank, host in enumerate(self.gather(socket.gethostname())) if host == socket.gethostname()]

    @contextmanager
    def own_cores(self) -> Iterator[int]:
        """Give ranks that share cores a part each, and yield how many this one may keep busy.

        Otherwise one's emulator thread wakes on the other's core.
        """
        cores, budget = sorted(os.sched_getaffinity(0)), core_count()
        places = self.gather((socket.gethostname(), cores))
        sharers = [rank for rank, place in enumerate(places) if place == places[self.index]]
        os.sched_setaffinity(0, share_of_cores(sharers.index(self.index), len(sharers)))
        try:
            yield max(budget // len(sharers), 1)
        finally:
            os.sched_setaffinity(0, cores)

    def sync_errors(self) -> AbstractContextManager[None]:
        """Raise any rank's error in this block on all ranks. Its collectives must lie within `assert_same_call`."""
        return self._sharing_faults() if self._communicator else nullcontext()

    @contextmanager
    def _sharing_faults(self) -> Iterator[None]:
        outcome: Any = END_OF_BLOCK
        try:
            yield
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            if self.all_raised(error) or self._is_out_of_step:
                raise
            is_explained = isinstance(error, InputError | RunError | KeyboardInterrupt)
            outcome = (
                error if is_explained else RunError(f"Worker {self.index} failed:\n{traceback.format_exc().rstrip()}")
            )
        self._meet(outcome)

    @contextmanager
    def assert_same_call(self, call: str, digest: str) -> Iterator[None]:
        """For collectives that a user's code sets off. All ranks must come to the same call and arguments."""
        if self._communicator:
            self._meet((call, digest))
        try:
            yield
        except BaseException as error:
            self._is_out_of_step = not self.all_raised(error)
            raise

    def _meet(self, outcome: BaseException | tuple[str, str]) -> None:
        outcomes = self.gather(outcome)
        for rank, fault in enumerate(outcomes):
            if isinstance(fault, BaseException):
                is_the_hosts = rank and isinstance(fault, InputError)
                raise self.shared(InputError(f"On worker {rank}: {fault}") if is_the_hosts else fault)
        if len(set(outcomes)) > 1:
            calls = list(dict.fromkeys(each[0] for each in outcomes if isinstance(each, tuple)))
            found = f"gave {calls[0]} different arguments" if len(calls) == 1 else f"came to {' and to '.join(calls)}"
            raise self.shared(
                InputError(
                    f"The workers {found}, but they must act alike and keep the same weights. "
                    "Decide by numbers that they share, such as those of learner.average and learner.rng."
                )
            )

    def shared(self, fault: BaseException) -> BaseException:
        """Mark a fault that every rank is about to raise."""
        self._shared_fault = fault if self._communicator else None
        return fault

    def all_raised(self, fault: BaseException) -> bool:
        """Whether collectives are still safe. If not, the other ranks are waiting for this one."""
        return not self._communicator or fault is self._shared_fault or isinstance(fault, Diverged)

    def abort(self, status: int) -> None:
        self._communicator.Abort(status)


ALONE = Ranks()


def job_ranks() -> Ranks:
    """Under mpiexec, all its ranks. Join them before anything can fail, or the others would wait for ever."""
    if launched_ranks() < 2:
        return ALONE
    require_extra("mpi", "Training under mpiexec")
    return Ranks.of_mpi_job()


def split_evenly(total: int, parts: int) -> list[range]:
    """Consecutive ranges that cover `total` items, the longer ones first."""
    size, extra = divmod(total, parts)
    starts = [part * size + min(part, extra) for part in range(parts + 1)]
    return [range(starts[part], starts[part + 1]) for part in range(parts)]
