"""The processes that train one run together. Alone, every collective returns its input."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import psutil

from ppo_mx.errors import InputError, RunError

T = TypeVar("T")

# MPICH's default launcher listens on every network interface. This one only forks.
LOCAL_LAUNCHER = "mpiexec.gforker"
# Each rank would listen too, through whichever of its two transports MPICH picks.
SHARED_MEMORY_ONLY = {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}


def launched_by_mpi() -> bool:
    return any(int(os.environ.get(name, 1)) > 1 for name in ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE"))


def speaks_for_job() -> bool:
    """Under mpiexec, only the first rank prints results and the faults that all ranks share."""
    return all(os.environ.get(name, "0") == "0" for name in ("PMI_RANK", "OMPI_COMM_WORLD_RANK"))


class Ranks:
    """Every rank must make the same collective calls in the same order."""

    def __init__(self, communicator: Any = None) -> None:
        self._communicator = communicator
        self.index: int = communicator.rank if communicator else 0
        self.count: int = communicator.size if communicator else 1
        self._shared_fault: BaseException | None = None

    @classmethod
    def of_mpi_job(cls) -> "Ranks":
        if any(process.name() == LOCAL_LAUNCHER for process in psutil.Process().parents()):
            os.environ.update(SHARED_MEMORY_ONLY)
        from mpi4py import MPI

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

    def sum_own_share(self, vector: np.ndarray) -> None:
        """Replace this rank's share of a vector by that share's sum over all ranks."""
        if self._communicator:
            own = self.share(len(vector))
            total = np.empty(len(own), vector.dtype)
            self._communicator.Reduce_scatter(vector, total, self._share_sizes(vector))
            vector[own.start : own.stop] = total

    def exchange_shares(self, vector: np.ndarray) -> None:
        """Fill a vector with each rank's own share of it."""
        if self._communicator:
            from mpi4py import MPI

            self._communicator.Allgatherv(MPI.IN_PLACE, [vector, self._share_sizes(vector)])

    def _share_sizes(self, vector: np.ndarray) -> list[int]:
        return [len(share) for share in split_evenly(len(vector), self.count)]

    def gather(self, item: T) -> list[T]:
        """Every rank's item, on every rank."""
        return self._communicator.allgather(item) if self._communicator else [item]

    def concatenate(self, items: list[T]) -> list[T]:
        return [item for part in self.gather(items) for item in part]

    @contextmanager
    def together(self) -> Iterator[None]:
        """A fault in this block, on any rank, is raised on all of them. The block must hold no collective."""
        if not self._communicator:
            yield
            return
        fault: BaseException | None = None
        try:
            yield
        except (InputError, RunError, KeyboardInterrupt) as error:
            fault = error
        except Exception:
            fault = RunError(f"Worker {self.index} failed:\n{traceback.format_exc().rstrip()}")
        self._shared_fault = next(filter(None, self.gather(fault)), None)
        if self._shared_fault:
            raise self._shared_fault

    def all_raised(self, fault: BaseException) -> bool:
        """Whether collectives are still safe. If not, the other ranks are waiting for this one."""
        return not self._communicator or fault is self._shared_fault

    def abort(self, status: int) -> None:
        self._communicator.Abort(status)


ALONE = Ranks()


def split_evenly(total: int, parts: int) -> list[range]:
    """Consecutive ranges that cover `total` items, the longer ones first."""
    size, extra = divmod(total, parts)
    starts = [part * size + min(part, extra) for part in range(parts + 1)]
    return [range(starts[part], starts[part + 1]) for part in range(parts)]
