"""The one place that imports MXNet."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ppo_mx.errors import InputError, RunError
from ppo_mx.messages import STDERR
from ppo_mx.runtime.deferred import deferring

SYSTEM_PACKAGES = {"libquadmath.so": "libquadmath0", "libgomp.so": "libgomp1"}
# They load ONNX and most of SciPy, where those are installed: a third of the import's time, and more of its memory.
SELDOM_USED = ("mxnet.contrib.onnx", "mxnet.contrib.quantization", "mxnet.onnx", "mxnet.test_utils")


@contextmanager
def _without_engine_line() -> Iterator[None]:
    """MXNet's C++ names its engine on stderr, and has no switch for that. Any other line is passed on."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(STDERR), "wb") as stderr:
        os.dup2(held.fileno(), STDERR)
        try:
            yield
        finally:
            if base := sys.modules.get("mxnet.base"):  # It is there even if Ctrl-C has cut the import short.
                base._LIB.MXNDArrayWaitAll()  # starts the engine
            os.dup2(stderr.fileno(), STDERR)
            held.seek(0)
            stderr.writelines(line for line in held if b"MXNet start using engine" not in line)


try:
    with _without_engine_line(), deferring(SELDOM_USED):
        import mxnet as mx
except OSError as error:
    for library, package in SYSTEM_PACKAGES.items():
        if library in str(error):
            raise RunError(f"MXNet needs {library}. On Debian or Ubuntu, run: sudo apt install {package}") from None
    raise

__all__ = ["context", "mx", "reason"]


def context(device: str, local_rank: int = 0) -> Any:
    if device == "cpu":
        return mx.cpu()
    if not mx.runtime.Features().is_enabled("CUDA"):
        raise InputError("device gpu needs a CUDA build of MXNet, such as mxnet-cu117. This one is for CPUs.")
    if not mx.context.num_gpus():
        raise InputError("device gpu was asked for, but MXNet sees no GPU.")
    return mx.gpu(local_rank % mx.context.num_gpus())


def reason(error: Exception) -> str:
    """An MXNetError without its C++ stack."""
    return str(error).strip().splitlines()[-1]
