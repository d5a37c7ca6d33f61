"""What this process may use of the machine: cores, instructions and memory."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
from threadpoolctl import threadpool_limits

from ppo_mx.errors import InputError

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def _cgroup_folders(controller: str) -> list[Path]:
    """Return the folders of our control group and of those above it. In cgroups v2 the controller is ""."""
    if not OWN_CGROUPS.exists():
        return []
    folders = []
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(group).relative_to("/")
            folders += [CGROUPS / controller / path for path in (own, *own.parents)]
    return folders


def _cgroup_limits(controller: str, *files: str) -> list[list[int]]:
    """Return the numbers in these files, for each of our control groups that has them. "max" means no limit."""
    limits = []
    for folder in _cgroup_folders(controller):
        with suppress(OSError, ValueError):
            text = " ".join((folder / file).read_text() for file in files)
            limits.append([int(word) for word in text.split()])
    return limits


def core_count() -> int:
    """Return how many cores we may keep busy, within the affinity mask, Slurm's grant and a container's quota."""
    limits = [len(os.sched_getaffinity(0))]
    granted = os.environ.get("SLURM_CPUS_PER_TASK", "")
    if granted.isdecimal():
        limits.append(int(granted))
    quotas = _cgroup_limits("", "cpu.max") + _cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    for quota, period in quotas:
        if quota > 0:
            limits.append(math.ceil(quota / period))
    return min(limits)


def free_memory() -> int:
    """Return how many more bytes we may use, within a container's quota and `ulimit -v`."""
    used = psutil.Process().memory_info()
    limits = [psutil.virtual_memory().available]
    for (quota,) in _cgroup_limits("", "memory.max") + _cgroup_limits("memory", "memory.limit_in_bytes"):
        limits.append(quota - used.rss)
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        limits.append(address_space - used.vms)
    return max(min(limits), 0)


def refuse_oversized(needed: float, what: str) -> None:
    """Raise an InputError if `what` needs more bytes than are free."""
    free = free_memory()
    if needed > free:
        raise InputError(f"{what} needs about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free.")


def share_of_cores(index: int, sharers: int) -> list[int]:
    """Return the cores for one of several processes. If there are too few, processes share a core."""
    cores = sorted(os.sched_getaffinity(0))
    if index >= len(cores):
        return [cores[index % len(cores)]]
    return np.array_split(cores, sharers)[index].tolist()


def visible_gpus() -> list[str]:
    """Return the ids of our GPUs, as CUDA_VISIBLE_DEVICES takes them, without loading MXNet."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    devices = list(Path("/dev").glob("nvidia[0-9]*"))
    return [str(number) for number in range(len(devices))]


def thread_budget(cores: int | None = None) -> int:
    """Return the most threads to use: OMP_NUM_THREADS if it is set, or else one for each core."""
    chosen = os.environ.get("OMP_NUM_THREADS", "").split(",")[0]
    if chosen.isdecimal():
        return max(1, int(chosen))
    return cores or core_count()


@contextmanager
def limited_threads(threads: int) -> Iterator[None]:
    """Give MXNet that many threads, and BLAS one.

    Idle BLAS threads spin on the cores that MXNet needs, and their number would change the rounding.
    BLAS goes first, since limiting MXNet's OpenBLAS also sets OpenMP's count.
    """
    with threadpool_limits(1, "blas"), threadpool_limits(threads, "openmp"):
        yield


def cpu_flags() -> set[str]:
    """Return the instruction sets that oneDNN will use, as /proc/cpuinfo spells them."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    limit = os.environ.get("DNNL_MAX_CPU_ISA", "ALL").upper()
    if limit != "ALL" and not limit.endswith(("BF16", "AMX")):
        flags.discard("avx512_bf16")
        if not limit.startswith("AVX512_CORE"):
            flags.discard("avx512bw")
    return flags


def prepare_mxnet_import() -> None:
    """Set what MXNet reads as it loads. A variable that the user has set is kept."""
    np.__dict__.setdefault("bool", bool)  # MXNet reads this alias, which NumPy 1.24 removed.
    # Our operators run strictly one after another, so a scheduler only adds hand-offs.
    os.environ.setdefault("MXNET_ENGINE_TYPE", "NaiveEngine")
    os.environ.setdefault("MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN", "1000")
    # MXNet would otherwise cap itself at half of the cores.
    os.environ.setdefault("MXNET_OMP_MAX_THREADS", str(core_count()))
    # An idle thread would spin 300,000 times, and starve another run on the same cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    os.environ.setdefault("MXNET_SUBGRAPH_VERBOSE", "0")  # It would print a line for every graph.
    # cuDNN would otherwise pick its algorithms by timing them, and a resume would round differently.
    os.environ.setdefault("MXNET_CUDNN_AUTOTUNE_DEFAULT", "0")
    os.environ.setdefault("MXNET_ENFORCE_DETERMINISM", "1")
