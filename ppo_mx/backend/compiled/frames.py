"""Writing pictures into the memory, and in the layout, that the first layer reads."""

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
HALF_A_BFLOAT16_STEP = 0x8000
CACHED_PIXELS = 100_000


@dataclass(frozen=True)
class Tiling:
    """Space-to-depth: each `size` x `size` tile of a picture becomes that many channels of one pixel."""

    source: str
    size: int
    centered: bool
    """Whether each picture's mean is subtracted on the way."""

    def shape(self, picture_shape: tuple[int, ...]) -> tuple[int, ...]:
        channels, height, width = picture_shape
        return channels * self.size**2, height // self.size, width // self.size

    def allocate(self, shape: tuple[int, ...], context: Any) -> Buffer:
        return Buffer.zeros(shape, context)

    def write(self, pictures: np.ndarray, rows: np.ndarray, target: np.ndarray) -> None:
        """A few pictures at a time, which stay in the cache from one pass to the next."""
        stride = math.ceil(CACHED_PIXELS / pictures[0].size)
        for start in range(0, len(rows), stride):
            some = pictures[rows[start : start + stride]]
            self._write(some, target[start : start + len(some)])

    def _center(self, pictures: np.ndarray, floats: np.ndarray) -> None:
        flat = floats.reshape(len(floats), -1)
        whole = flat if flat.size == pictures.size else pictures.reshape(len(pictures), -1).astype(np.float32)
        flat -= (np.einsum("ij->i", whole) / whole.shape[1])[:, None]

    def _write(self, pictures: np.ndarray, target: np.ndarray) -> None:
        size, (count, _, rows, columns) = self.size, target.shape
        tiles = pictures[:, :, : rows * size, : columns * size].reshape(count, -1, rows, size, columns, size)
        target.reshape(count, -1, size, size, rows, columns)[...] = tiles.transpose(0, 1, 3, 5, 2, 4)
        if self.centered:
            self._center(pictures, target)


@dataclass(frozen=True)
class BlockedTiling(Tiling):
    """4x4 tiles of one-byte pixels, written as bfloat16 in oneDNN's own layout.

    That layout keeps 16 channels of a pixel side by side, and here those are one tile. From any other,
    oneDNN would rearrange the frames twice for each minibatch. bfloat16 holds any byte exactly.
    """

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

    def _write(self, pictures: np.ndarray, target: np.ndarray) -> None:
        _, _, rows, columns, _ = target.shape
        # A tile's row is four bytes, so it moves as one word.
        words = np.ascontiguousarray(pictures[:, :, : rows * 4, : columns * 4]).view(np.uint32)
        floats = np.stack([words[:, :, line::4] for line in range(4)], axis=-1).view(pictures.dtype).astype(np.float32)
        bits = floats.view(np.uint32)
        if self.centered:
            self._center(pictures, floats)
            bits += HALF_A_BFLOAT16_STEP
        np.right_shift(bits, 16, out=target, casting="unsafe")  # bfloat16 is the upper half of float32.
