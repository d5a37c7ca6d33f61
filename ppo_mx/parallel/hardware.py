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


def _cgroup_numbers(controller: str, *files: str) -> Iterator[list[int]]:
    """What the files hold in our control group and those above it. Version 2 has no controller."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):
                    texts = [(CGROUPS / controller / folder.relative_to("/") / file).read_text() for file in files]
                    yield [int(word) for word in " ".join(texts).split()]


def core_count() -> int:
    quotas = [*_cgroup_numbers("", "cpu.max"), *_cgroup_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    granted = [int(count)] if (count := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdecimal() else []
    return min(
        [len(os.sched_getaffinity(0)), *granted, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)]
    )


def free_memory() -> int:
    """Bytes, within a container's quota and `ulimit -v`."""
    used = psutil.Process().memory_info()
    quotas = [*_cgroup_numbers("", "memory.max"), *_cgroup_numbers("memory", "memory.limit_in_bytes")]
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    room = [] if address_space == resource.RLIM_INFINITY else [address_space - used.vms]
    return max(min([psutil.virtual_memory().available, *room, *(quota - used.rss for (quota,) in quotas)]), 0)


def refuse_oversized(needed: float, what: str) -> None:
    if needed > (free := free_memory()):
        raise InputError(f"{what} needs about {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free.")


def share_of_cores(index: int, sharers: int) -> list[int]:
    """One of several processes' part of the cores, which is never empty."""
    cores = sorted(os.sched_getaffinity(0))
    return np.array_split(cores, sharers)[index].tolist() or [cores[index % len(cores)]]


def visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    return [str(number) for number, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]


def thread_budget(cores: int | None = None) -> int:
    chosen = os.environ.get("OMP_NUM_THREADS", "").split(",")[0]
    return max(1, int(chosen)) if chosen.isdecimal() else cores or core_count()


@contextmanager
def limited_threads(threads: int) -> Iterator[None]:
    """Idle BLAS threads spin on the cores that MXNet needs, and their number would change the rounding.

    BLAS goes first: limiting MXNet's OpenBLAS also sets OpenMP's count.
    """
    with threadpool_limits(1, "blas"), threadpool_limits(threads, "openmp"):
        yield


def cpu_flags() -> set[str]:
    """The instruction sets that oneDNN will use, as /proc/cpuinfo spells them."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    limit = os.environ.get("DNNL_MAX_CPU_ISA", "ALL").upper()
    if limit != "ALL" and not limit.endswith(("BF16", "AMX")):
        flags.discard("avx512_bf16")
        if not limit.startswith("AVX512_CORE"):
            flags.discard("avx512bw")
    return flags


def prepare_mxnet_import() -> None:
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
