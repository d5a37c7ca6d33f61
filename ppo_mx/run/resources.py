"""Fitting a run to this machine: precision, threads and memory."""

import math

from ppo_mx.config import Config
from ppo_mx.envs.observations import ObservationCodec
from ppo_mx.errors import InputError
from ppo_mx.parallel import hardware

SAMPLE_OVERHEAD_BYTES = 500  # actions, values, flags and the Python objects that carry them
SMALL_PICTURE = 1024  # Up to this many numbers, a network's time goes into its calls and not its arithmetic.


def _has_large_pictures(observations: ObservationCodec) -> bool:
    return any(math.prod(observations.shapes[name]) > SMALL_PICTURE for name in observations.pictures)


def choose_precision(config: Config, observations: ObservationCodec) -> str:
    flags = hardware.cpu_flags() if config.device == "cpu" else set()
    if config.precision == "auto":
        pays = _has_large_pictures(observations) and "avx512_bf16" in flags and not config.eager
        return "bfloat16" if pays else "float32"
    if config.precision == "bfloat16" and "avx512bw" not in flags:
        raise InputError("precision bfloat16 needs a CPU with AVX-512. Use --precision float32.")
    return config.precision


def choose_threads(config: Config, observations: ObservationCodec, cores: int | None = None) -> int:
    # A small network's operators end sooner than a second thread can start on them.
    return config.threads or (hardware.thread_budget(cores) if _has_large_pictures(observations) else 1)


def refuse_oversized_rollout(config: Config, observations: ObservationCodec, share_on_host: float = 1.0) -> None:
    names = ("paths", "max_path_length") if config.paths else ("num_envs", "horizon")
    sample_bytes = SAMPLE_OVERHEAD_BYTES + (config.memory != "none") * config.memory_size * 16
    for name, shape in observations.shapes.items():
        # Vectors are also held normalised, with float64 intermediates. Whole episodes are compacted once.
        copies = 1 + bool(config.normalize_pictures) if name in observations.pictures else 6
        sample_bytes += math.prod(shape) * observations.dtypes[name].itemsize * (copies + bool(config.paths))
    factors = " x ".join(f"{name} {getattr(config, name):,}" for name in names)
    shapes = " and ".join(map(str, observations.shapes.values()))
    needed = min(math.prod(getattr(config, name) for name in names) * sample_bytes, 10**30) * share_on_host
    hardware.refuse_oversized(needed, f"A rollout of {factors}, with observations of shape {shapes},")
