"""Fitting a run to this machine: precision, threads and memory."""

import math

from ppo_mx.config import Config
from ppo_mx.envs.observations import ObservationCodec
from ppo_mx.errors import InputError
from ppo_mx.parallel import hardware

SMALL_PICTURE = 1024  # Up to this many numbers, a network's time goes into its calls and not its arithmetic.


def _has_large_pictures(observations: ObservationCodec) -> bool:
    return any(math.prod(observations.shapes[name]) > SMALL_PICTURE for name in observations.images)


def choose_precision(config: Config, observations: ObservationCodec) -> str:
    flags = hardware.cpu_flags() if config.device == "cpu" else set()
    if config.precision == "auto":
        pays = _has_large_pictures(observations) and "avx512_bf16" in flags and not config.eager
        return "bfloat16" if pays else "float32"
    if config.precision == "bfloat16" and "avx512bw" not in flags:
        raise InputError("precision bfloat16 needs a CPU with AVX-512. Use --precision float32.")
    return config.precision


def choose_threads(observations: ObservationCodec, cores: int | None = None) -> int:
    # A small network's operators end sooner than a second thread can start on them.
    return hardware.thread_budget(cores) if _has_large_pictures(observations) else 1
