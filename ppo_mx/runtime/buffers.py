"""Memory that NumPy and MXNet both see."""

import math
from typing import Any

import numpy as np

from ppo_mx.runtime.engine import mx

ALIGNMENT = 16  # floats in a cache line, which is also one AVX-512 register


class Buffer:
    """On the CPU `host` and `device` are the same memory, and moving data between them is free."""

    def __init__(self, host: np.ndarray, context: Any, device: Any = None) -> None:
        self.host = host
        self._shared = context == mx.cpu()
        if device is None:
            # from_numpy makes its argument read-only, hence the view.
            device = mx.nd.from_numpy(host.view()) if self._shared else mx.nd.array(host, context)
        self.device = device

    @classmethod
    def zeros(cls, shape: tuple[int, ...], context: Any) -> "Buffer":
        size = math.prod(shape)
        memory = np.zeros(size + ALIGNMENT, dtype=np.float32)
        skipped = -(memory.ctypes.data // memory.itemsize) % ALIGNMENT
        return cls(memory[skipped : skipped + size].reshape(shape), context)

    def section(self, start: int, shape: tuple[int, ...]) -> "Buffer":
        span = slice(start, start + math.prod(shape))
        device = None if self._shared else self.device[span].reshape(shape)
        return Buffer(self.host[span].reshape(shape), self.device.context, device)

    def upload(self) -> None:
        if not self._shared:
            self.device[:] = self.host

    def download(self) -> np.ndarray:
        """Wait for MXNet, and bring `host` up to date."""
        mx.nd.waitall()
        if not self._shared:
            self.host[...] = self.device.asnumpy()
        return self.host


class FlatArrays:
    """Named arrays that lie end to end in one buffer, so that one operator or exchange covers them all."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], context: Any) -> None:
        self.shapes = shapes
        self.spans: dict[str, range] = {}
        size = 0
        for name, shape in shapes.items():
            self.spans[name] = range(size, size + math.ceil(math.prod(shape) / ALIGNMENT) * ALIGNMENT)
            size = self.spans[name].stop
        self.whole = Buffer.zeros((max(size, 1),), context)
        self.parts = {name: self.whole.section(self.spans[name].start, shape) for name, shape in shapes.items()}

    def state(self) -> dict[str, np.ndarray]:
        self.whole.download()
        return {name: part.host.copy() for name, part in self.parts.items()}

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        for name, part in self.parts.items():
            part.host[...] = arrays[name]
        self.whole.upload()
