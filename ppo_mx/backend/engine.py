"""The one place that imports MXNet."""

from typing import Any

from ppo_mx.errors import InputError, RunError

SYSTEM_PACKAGES = {"libquadmath.so": "libquadmath0", "libgomp.so": "libgomp1"}

try:
    import mxnet as mx
except OSError as error:
    for library, package in SYSTEM_PACKAGES.items():
        if library in str(error):
            raise RunError(f"MXNet needs {library}. On Debian or Ubuntu, run: sudo apt install {package}") from None
    raise

__all__ = ["Tensor", "context", "mx"]

Tensor = Any
"""An NDArray or a Symbol. A formula takes `F`, which is `mx.nd` or `mx.sym` to match."""


def context(device: str, rank: int = 0) -> Any:
    if device == "cpu":
        return mx.cpu()
    if not mx.runtime.Features().is_enabled("CUDA"):
        raise InputError("device gpu needs a CUDA build of MXNet, such as mxnet-cu117. This one is for CPUs.")
    if not mx.context.num_gpus():
        raise InputError("device gpu was asked for, but MXNet sees no GPU.")
    return mx.gpu(rank % mx.context.num_gpus())
