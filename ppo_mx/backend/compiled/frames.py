"""Writing observations into the memory, and in the layout, that the first layer reads."""

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppo_mx.backend.buffers import Buffer
from ppo_mx.backend.engine import mx
from ppo_mx.errors import RunError

BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
BFLOAT16_ONE = 0x3F80


@dataclass(frozen=True)
class Tiling:
    """Space-to-depth: each `size` x `size` tile of a picture becomes that many channels of one pixel."""

    size: int = 1

    def shape(self, observation_shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.size == 1:
            return observation_shape
        channels, height, width = observation_shape
        return channels * self.size**2, height // self.size, width // self.size

    def allocate(self, shape: tuple[int, ...], context: Any) -> Buffer:
        return Buffer.zeros(shape, context)

    def write(self, observations: np.ndarray, target: np.ndarray) -> None:
        """Rearrange and convert to float32 in one pass."""
        if self.size == 1:
            target[...] = observations
            return
        size, (count, _, rows, columns) = self.size, target.shape
        tiles = observations[:, :, : rows * size, : columns * size].reshape(count, -1, rows, size, columns, size)
        target.reshape(count, -1, size, size, rows, columns)[...] = tiles.transpose(0, 1, 3, 5, 2, 4)


@dataclass(frozen=True)
class BlockedTiling(Tiling):
    """4x4 tiles of uint8 frames, written as bfloat16 in oneDNN's own layout.

    That layout keeps 16 channels of a pixel side by side, and here those are one tile. From any other,
    oneDNN would rearrange the frames twice for each minibatch. bfloat16 holds 0 to 255 exactly.
    """

    size: int = 4

    def allocate(self, shape: tuple[int, ...], context: Any) -> Buffer:
        count, channels, rows, columns = shape
        device = mx.nd.empty(shape, context, BFLOAT16)
        address = ctypes.POINTER(ctypes.c_uint16)()
        mx.base.check_call(mx.base._LIB.MXNDArrayGetData(device.handle, ctypes.byref(address)))
        # An array keeps the layout of the convolution that last wrote it. There is no other way to ask for one.
        blank, kernel = (
            mx.nd.amp_cast(mx.nd.zeros(extents), dtype=BFLOAT16)
            for extents in ((count, 16, rows + 1, columns + 1), (channels, 16, 2, 2))
        )
        with mx.autograd.train_mode():
            mx.nd.Convolution(blank, kernel, no_bias=True, kernel=(2, 2), num_filter=channels, out=device)
        device.wait_to_read()
        host = np.ctypeslib.as_array(address, (count, channels // 16, rows, columns, 16))
        host[0, -1, 0, -1, 1] = BFLOAT16_ONE
        if mx.nd.amp_cast(device, dtype="float32")[0, channels - 15, 0, -1].asscalar() != 1:
            raise RunError("oneDNN lays out bfloat16 in an unknown way on this CPU. Use --precision float32.")
        return Buffer(host, context, device)

    def write(self, observations: np.ndarray, target: np.ndarray) -> None:
        count, _, rows, columns, _ = target.shape
        # A tile's row is four bytes, so it moves as one word.
        words = np.ascontiguousarray(observations[:, :, : rows * 4, : columns * 4]).view(np.uint32)
        tiles = np.stack([words[:, :, line::4] for line in range(4)], axis=-1).view(np.uint8)
        # bfloat16 is the upper half of float32. A few frames at a time stay in the cache.
        stride = math.ceil(100_000 / tiles[0].size)
        for start in range(0, count, stride):
            floats = tiles[start : start + stride].astype(np.float32)
            np.right_shift(floats.view(np.uint32), 16, out=target[start : start + stride], casting="unsafe")
