"""Writing pictures into the memory, and in the layout, that the first layer reads."""

import ctypes
import functools
import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from ppo_mx.errors import RunError
from ppo_mx.runtime.buffers import Buffer
from ppo_mx.runtime.engine import mx

BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
BFLOAT16_ONE = 0x3F80
HALF_A_BFLOAT16_STEP = 0x8000
CACHED_PIXELS = 100_000
BLOCKS = (16, 8)  # the floats in a register of AVX-512, and of AVX2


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


@functools.cache
def _line_order(channels: int, rows: int, columns: int, block: int) -> np.ndarray:
    """For each tile's line in the blocked layout, its place in the picture."""
    places = np.arange(channels * rows * 4 * columns).reshape(channels, rows, -1, block // 4, columns)
    return places.transpose(0, 2, 1, 4, 3).ravel()


@dataclass(frozen=True)
class BlockedTiling(Tiling):
    """4x4 tiles of one-byte pixels, written in oneDNN's own layout.

    That layout keeps a block of a pixel's channels side by side, and here those are a tile, or half of one.
    From any other, oneDNN would rearrange the frames twice for each minibatch.
    """

    bfloat16: bool
    """It holds any byte exactly."""

    def allocate(self, shape: tuple[int, ...], context: Any) -> Buffer:
        count, channels, rows, columns = shape
        dtype, element = (BFLOAT16, ctypes.c_uint16) if self.bfloat16 else (np.float32, ctypes.c_float)
        device, address = mx.nd.empty(shape, context, dtype), ctypes.POINTER(element)()
        mx.base.check_call(mx.base._LIB.MXNDArrayGetData(device.handle, ctypes.byref(address)))
        # An array keeps the layout of the convolution that last wrote it. There is no other way to ask for one.
        blank, kernel = (
            mx.nd.amp_cast(mx.nd.zeros(extents), dtype=dtype)
            for extents in ((count, 16, rows + 1, columns + 1), (channels, 16, 2, 2))
        )
        with mx.autograd.train_mode():
            mx.nd.Convolution(blank, kernel, no_bias=True, kernel=(2, 2), num_filter=channels, out=device)
        device.wait_to_read()
        marks = np.random.default_rng(0).integers(2, size=math.prod(shape[1:]))
        np.ctypeslib.as_array(address, marks.shape)[:] = marks * (BFLOAT16_ONE if self.bfloat16 else 1)
        as_read = mx.nd.amp_cast(device, dtype="float32").asnumpy()[0]
        for block in BLOCKS:
            if np.array_equal(np.moveaxis(as_read.reshape(-1, block, rows, columns), 1, -1).ravel(), marks):
                host = np.ctypeslib.as_array(address, (count, channels // block, rows, columns, block))
                return Buffer(host, context, device)
        if self.bfloat16:
            raise RunError("oneDNN lays out bfloat16 in an unknown way on this CPU. Use --precision float32.")
        return super().allocate(shape, context)

    def _write(self, pictures: np.ndarray, target: np.ndarray) -> None:
        if target.ndim == 4:
            return super()._write(pictures, target)
        count, _, rows, columns, block = target.shape
        # A tile's line is four bytes, so it moves as one word.
        words = np.ascontiguousarray(pictures[:, :, : rows * 4, : columns * 4]).view(np.int32).reshape(count, -1)
        ordered = words.take(_line_order(pictures.shape[1], rows, columns, block), 1, mode="wrap")
        floats = np.empty(target.shape, np.float32) if self.bfloat16 else target
        floats[...] = ordered.view(pictures.dtype).reshape(target.shape)
        if self.centered:
            self._center(pictures, floats)
        if self.bfloat16:
            if self.centered:
                floats.view(np.uint32)[...] += HALF_A_BFLOAT16_STEP
            upper_halves = target.reshape(1, -1)  # bfloat16 is the upper half of float32.
            cv2.split(floats.view(np.uint16).reshape(1, -1, 2), [np.empty_like(upper_halves), upper_halves])
