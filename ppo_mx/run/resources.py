"""Fitting a run to this machine: cores, precision, threads and memory."""

import math
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
from threadpoolctl import threadpool_limits

from ppo_mx.config.settings import Config
from ppo_mx.envs.observations import ObservationCodec
from ppo_mx.errors import InputError
from ppo_mx.parallel import hardware as runtime
from ppo_mx.parallel.ranks import Ranks

SAMPLE_OVERHEAD_BYTES = 500  # actions, values, flags and the Python objects that carry them


def ranks_on_this_host(ranks: Ranks) -> int:
    return ranks.gather(socket.gethostname()).count(socket.gethostname())


@contextmanager
def own_cores(ranks: Ranks) -> Iterator[None]:
    """Give ranks that share cores a part each. Otherwise one's emulator thread wakes on the other's core."""
    cores = sorted(os.sched_getaffinity(0))
    places = ranks.gather((socket.gethostname(), cores))
    sharers = [rank for rank, place in enumerate(places) if place == places[ranks.index]]
    os.sched_setaffinity(0, runtime.share_of_cores(sharers.index(ranks.index), len(sharers)))
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@contextmanager
def limited_threads(threads: int) -> Iterator[None]:
    """Idle BLAS threads spin on the cores that MXNet needs, and their number would change the rounding.

    BLAS goes first: limiting MXNet's OpenBLAS also sets OpenMP's count.
    """
    with threadpool_limits(1, "blas"), threadpool_limits(threads, "openmp"):
        yield


def choose_precision(config: Config, observations: ObservationCodec) -> str:
    flags = runtime.cpu_flags() if config.device == "cpu" else set()
    if config.precision == "auto":
        return "bfloat16" if observations.is_picture and "avx512_bf16" in flags else "float32"
    if config.precision == "bfloat16" and "avx512bw" not in flags:
        raise InputError("precision bfloat16 needs a CPU with AVX-512. Use --precision float32.")
    return config.precision


def choose_threads(config: Config, observations: ObservationCodec) -> int:
    # A small MLP's operators end sooner than a second thread can start on them.
    return config.threads or (runtime.thread_budget() if observations.is_picture else 1)


def refuse_oversized_rollout(config: Config, observations: ObservationCodec, share_on_host: float) -> None:
    names = ("paths", "max_path_length") if config.paths else ("num_envs", "horizon")
    samples = math.prod(getattr(config, name) for name in names)
    # Vectors are also held normalised, with float64 intermediates. Whole episodes are compacted once.
    copies = (1 if observations.is_picture else 6) + bool(config.paths)
    sample_bytes = math.prod(observations.shape) * observations.dtype.itemsize * copies + SAMPLE_OVERHEAD_BYTES
    needed, free = samples * sample_bytes * share_on_host, psutil.virtual_memory().available
    if needed > free:
        factors = " x ".join(f"{name} {getattr(config, name):,}" for name in names)
        raise InputError(
            f"A rollout of {factors}, with observations of shape {observations.shape}, needs about "
            f"{needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free."
        )
