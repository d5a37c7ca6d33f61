"""What this machine offers, and the state that MXNet must find when it is imported."""

import os
import sys
from pathlib import Path

import numpy as np


def prepare_mxnet_import() -> None:
    np.__dict__.setdefault("bool", bool)  # MXNet reads this alias, which NumPy 1.24 removed.
    # Our operators run strictly one after another, so a scheduler only adds hand-offs.
    os.environ.setdefault("MXNET_ENGINE_TYPE", "NaiveEngine")
    # MXNet would otherwise cap itself at half of the cores.
    os.environ.setdefault("MXNET_OMP_MAX_THREADS", str(core_count()))
    os.environ.setdefault("MXNET_SUBGRAPH_VERBOSE", "0")  # It would print a line for every graph.


def core_count() -> int:
    return len(os.sched_getaffinity(0))


def share_of_cores(index: int, sharers: int) -> list[int]:
    """One of several processes' part of the cores, which is never empty."""
    cores = sorted(os.sched_getaffinity(0))
    return np.array_split(cores, sharers)[index].tolist() or [cores[index % len(cores)]]


def thread_budget() -> int:
    chosen = os.environ.get("OMP_NUM_THREADS", "").split(",")[0]
    return max(1, int(chosen)) if chosen.isdecimal() else core_count()


def cpu_flags() -> set[str]:
    """The instruction sets that oneDNN will use, as /proc/cpuinfo spells them."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    limit = os.environ.get("DNNL_MAX_CPU_ISA", "ALL").upper()
    if limit != "ALL" and not limit.endswith(("BF16", "AMX")):
        flags.discard("avx512_bf16")
        if not limit.startswith("AVX512_CORE"):
            flags.discard("avx512bw")
    return flags


def child_environment() -> dict[str, str]:
    """Environment variables under which a new interpreter finds the modules that this one does."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
