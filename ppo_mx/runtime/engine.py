"""MXNet itself: its import, its devices, and memory that it shares with NumPy. No other module imports it."""

import importlib
import math
import os
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from ppo_mx.arrays import Arrays, Shapes
from ppo_mx.errors import STDERR, InputError, RunError

__all__ = ["C_API", "Buffer", "FlatArrays", "context", "mx", "reason", "row_products"]

SYSTEM_PACKAGES = {"libquadmath.so": "libquadmath0", "libgomp.so": "libgomp1"}
# They load ONNX and most of SciPy, where those are installed: a third of the import's time, and more of its memory.
SELDOM_USED = ("mxnet.contrib.onnx", "mxnet.contrib.quantization", "mxnet.onnx", "mxnet.test_utils")
ALIGNMENT = 16  # floats in a cache line, which is also one AVX-512 register
LARGE_PRODUCT = 10_000_000  # multiply-adds. With fewer, calling MXNet takes what oneDNN would save.


class _LazyModule(ModuleType):
    """A placeholder that imports the real module when one of its attributes is read."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(self.__name__), name)


@contextmanager
def _lazy_imports(names: Collection[str]) -> Iterator[None]:
    """Make an import of these submodules give a placeholder, which their packages keep after the block."""
    placeholders = {name: _LazyModule(name) for name in names if name not in sys.modules}
    sys.modules.update(placeholders)
    try:
        yield
    finally:
        for name, placeholder in placeholders.items():
            del sys.modules[name]
            package, _, attribute = name.rpartition(".")
            if package in sys.modules:
                vars(sys.modules[package]).setdefault(attribute, placeholder)


@contextmanager
def _hide_engine_banner() -> Iterator[None]:
    """Drop the line in which MXNet's C++ names its engine, which has no switch. Pass on the rest of stderr."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as captured, os.fdopen(os.dup(STDERR), "wb") as stderr:
        os.dup2(captured.fileno(), STDERR)
        try:
            yield
        finally:
            base = sys.modules.get("mxnet.base")  # It is there even if Ctrl-C has cut the import short.
            if base is not None:
                base._LIB.MXNDArrayWaitAll()  # This starts the engine.
            os.dup2(stderr.fileno(), STDERR)
            captured.seek(0)
            stderr.writelines(line for line in captured if b"MXNet start using engine" not in line)


try:
    with _hide_engine_banner(), _lazy_imports(SELDOM_USED):
        import mxnet as mx
except OSError as error:
    for library, package in SYSTEM_PACKAGES.items():
        if library in str(error):
            raise RunError(f"MXNet needs {library}. On Debian or Ubuntu, run: sudo apt install {package}") from None
    raise

C_API = mx.base._LIB
"""MXNet's C interface, and that of the OpenMP that it is linked with."""


def context(device: str, local_rank: int = 0) -> Any:
    """Return MXNet's context for the `device` setting. The ranks of one host take its GPUs in turn."""
    if device == "cpu":
        return mx.cpu()
    if not mx.runtime.Features().is_enabled("CUDA"):
        raise InputError("device gpu needs a CUDA build of MXNet, such as mxnet-cu117. This one is for CPUs.")
    if not mx.context.num_gpus():
        raise InputError("device gpu was asked for, but MXNet sees no GPU.")
    return mx.gpu(local_rank % mx.context.num_gpus())


def reason(error: Exception) -> str:
    """Return an MXNetError's message without its C++ stack."""
    return str(error).strip().splitlines()[-1]


def row_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left @ right.T` for float32 matrices.

    Large ones go to oneDNN. It uses the run's threads, and AVX-512 on CPUs that are too new for NumPy 1 to know.
    """
    if len(left) * right.size < LARGE_PRODUCT:
        return left @ right.T
    result = Buffer(_aligned(np.empty, (len(left), len(right))), mx.cpu())
    factors = [Buffer(np.ascontiguousarray(matrix), mx.cpu()).device for matrix in (left, right)]
    with mx.autograd.train_mode():  # Outside it, oneDNN may rearrange a factor in place.
        mx.nd.FullyConnected(*factors, no_bias=True, num_hidden=len(right), out=result.device)
    return result.download()


def _aligned(allocate: Callable[..., np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Return a float32 array that starts on a cache line."""
    size = math.prod(shape)
    memory = allocate(size + ALIGNMENT, np.float32)
    address_in_floats = memory.ctypes.data // memory.itemsize
    start = -address_in_floats % ALIGNMENT
    return memory[start : start + size].reshape(shape)


class Buffer:
    """One array, as NumPy sees it (`host`) and as MXNet sees it (`device`).

    On the CPU both are the same memory, so `upload` and `download` copy nothing.
    """

    def __init__(self, host: np.ndarray, context: Any, device: Any = None) -> None:
        self.host = host
        self._is_shared = context == mx.cpu()
        if device is not None:
            self.device = device
        elif self._is_shared:
            self.device = mx.nd.from_numpy(host.view())  # from_numpy makes its argument read-only, hence the view.
        else:
            self.device = mx.nd.array(host, context)

    @classmethod
    def zeros(cls, shape: tuple[int, ...], context: Any) -> "Buffer":
        """Return a buffer of float32 zeros that starts on a cache line."""
        return cls(_aligned(np.zeros, shape), context)

    def view(self, start: int, shape: tuple[int, ...]) -> "Buffer":
        """Return a part of a flat buffer, in the given shape. It shares the memory."""
        span = slice(start, start + math.prod(shape))
        host = self.host[span].reshape(shape)
        if self._is_shared:
            return Buffer(host, self.device.context)
        return Buffer(host, self.device.context, self.device[span].reshape(shape))

    def upload(self) -> None:
        """Bring `device` up to date."""
        if not self._is_shared:
            self.device[:] = self.host

    def download(self) -> np.ndarray:
        """Wait for MXNet, bring `host` up to date, and return it."""
        mx.nd.waitall()
        if not self._is_shared:
            self.host[...] = self.device.asnumpy()
        return self.host


class FlatArrays:
    """Named arrays that lie end to end in one buffer, so that one operation or exchange covers them all.

    `whole` is that buffer, `parts` are the named views of it, and `spans` say where each lies, with its padding.
    """

    def __init__(self, shapes: Shapes, context: Any) -> None:
        self.shapes = shapes
        self.spans: dict[str, range] = {}
        size = 0
        for name, shape in shapes.items():
            padded_size = math.ceil(math.prod(shape) / ALIGNMENT) * ALIGNMENT
            self.spans[name] = range(size, size + padded_size)
            size += padded_size
        self.whole = Buffer.zeros((max(size, 1),), context)
        self.parts = {name: self.whole.view(self.spans[name].start, shape) for name, shape in shapes.items()}

    def state(self) -> Arrays:
        """Return a copy of each array."""
        self.whole.download()
        return {name: part.host.copy() for name, part in self.parts.items()}

    def restore(self, arrays: Arrays) -> None:
        """Overwrite each array with the one of the same name."""
        for name, part in self.parts.items():
            part.host[...] = arrays[name]
        self.whole.upload()
