"""Writing images into the memory, and in the layout, that the first convolution reads.

`rewrites.tile_first_convolutions` changes that layer to read tiles, and the classes here produce the tiles.
"""

import ctypes
import functools
import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from ppo_mx.errors import RunError
from ppo_mx.runtime.engine import Buffer, mx

# NumPy has no bfloat16. MXNet names it by this dtype, and we hold its bits as uint16.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
BFLOAT16_ONE = 0x3F80
HALF_A_BFLOAT16_STEP = 0x8000
CHUNK_PIXELS = 100_000
BLOCK_SIZES = (16, 8)  # the floats in a register of AVX-512, and of AVX2


@dataclass(frozen=True)
class Tiling:
    """Space-to-depth: each `size` x `size` tile of an image becomes the channels of one pixel.

    With a size of 4, a (4, 84, 84) stack of frames becomes (64, 21, 21). Pixels past the last whole tile are dropped.
    """

    source: str
    """The name of the images in a batch."""
    size: int
    centered: bool
    """Whether each image's mean is subtracted on the way."""

    def shape(self, image_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of one tiled image."""
        channels, height, width = image_shape
        return channels * self.size**2, height // self.size, width // self.size

    def allocate(self, shape: tuple[int, ...], context: Any) -> Buffer:
        """Return a buffer for a batch of tiled images."""
        return Buffer.zeros(shape, context)

    def write(self, images: np.ndarray, rows: np.ndarray, target: np.ndarray) -> None:
        """Tile those rows of the images into `target`, in chunks that stay in the cache from one pass to the next."""
        chunk_size = math.ceil(CHUNK_PIXELS / images[0].size)
        for start in range(0, len(rows), chunk_size):
            chunk = images[rows[start : start + chunk_size]]
            self._write_chunk(chunk, target[start : start + len(chunk)])

    def _write_chunk(self, images: np.ndarray, target: np.ndarray) -> None:
        size = self.size
        count, _, rows, columns = target.shape
        cropped = images[:, :, : rows * size, : columns * size]
        tiles = cropped.reshape(count, -1, rows, size, columns, size)
        target.reshape(count, -1, size, size, rows, columns)[...] = tiles.transpose(0, 1, 3, 5, 2, 4)
        if self.centered:
            _subtract_means(images, target)


@dataclass(frozen=True)
class BlockedTiling(Tiling):
    """4x4 tiles of one-byte pixels, written in oneDNN's own layout.

    That layout is (images, channels / block, rows, columns, block), so a block of 16 or 8 channels lies side by side.
    Here a block is one tile, or half of one. From any other layout, oneDNN would rearrange the frames twice for
    each minibatch.
    """

    bfloat16: bool
    """Whether to write bfloat16, which holds any byte exactly."""

    def allocate(self, shape: tuple[int, ...], context: Any) -> Buffer:
        """Return a buffer in the blocked layout, or a plain one if oneDNN uses no layout that we know.

        MXNet cannot be asked for a layout, nor which one an array has. So a convolution writes the array, which
        then keeps that layout. We put a random pattern into its raw memory, and see how MXNet reads it back.
        """
        count, channels, rows, columns = shape
        dtype: Any = np.float32
        c_type: Any = ctypes.c_float
        one = 1
        if self.bfloat16:
            dtype = BFLOAT16
            c_type = ctypes.c_uint16
            one = BFLOAT16_ONE
        device = mx.nd.empty(shape, context, dtype)
        address = ctypes.POINTER(c_type)()
        mx.base.check_call(mx.base._LIB.MXNDArrayGetData(device.handle, ctypes.byref(address)))

        blank = mx.nd.amp_cast(mx.nd.zeros((count, 16, rows + 1, columns + 1)), dtype=dtype)
        kernel = mx.nd.amp_cast(mx.nd.zeros((channels, 16, 2, 2)), dtype=dtype)
        with mx.autograd.train_mode():
            mx.nd.Convolution(blank, kernel, no_bias=True, kernel=(2, 2), num_filter=channels, out=device)
        device.wait_to_read()

        pattern = np.random.default_rng(0).integers(2, size=channels * rows * columns)
        np.ctypeslib.as_array(address, pattern.shape)[:] = pattern * one
        read_back = mx.nd.amp_cast(device, dtype="float32").asnumpy()[0]
        for block in BLOCK_SIZES:
            in_blocks = np.moveaxis(read_back.reshape(-1, block, rows, columns), 1, -1)
            if np.array_equal(in_blocks.ravel(), pattern):
                host = np.ctypeslib.as_array(address, (count, channels // block, rows, columns, block))
                return Buffer(host, context, device)
        if self.bfloat16:
            raise RunError("oneDNN lays out bfloat16 in an unknown way on this CPU. Use --precision float32.")
        return super().allocate(shape, context)

    def _write_chunk(self, images: np.ndarray, target: np.ndarray) -> None:
        if target.ndim == 4:  # `allocate` fell back on a plain buffer.
            super()._write_chunk(images, target)
            return
        count, _, rows, columns, block = target.shape
        # One line of a tile is four bytes, so it moves as one 32-bit word.
        cropped = np.ascontiguousarray(images[:, :, : rows * 4, : columns * 4])
        words = cropped.view(np.int32).reshape(count, -1)
        order = _word_order(images.shape[1], rows, columns, block)
        pixels = words.take(order, 1, mode="wrap").view(images.dtype).reshape(target.shape)

        floats = target
        if self.bfloat16:
            floats = np.empty(target.shape, np.float32)
        floats[...] = pixels
        if self.centered:
            _subtract_means(images, floats)
        if self.bfloat16:
            _write_bfloat16(floats, target, needs_rounding=self.centered)


@functools.cache
def _word_order(channels: int, rows: int, columns: int, block: int) -> np.ndarray:
    """Return, for each word of four pixels in the blocked layout, its position in the image."""
    positions = np.arange(channels * rows * 4 * columns).reshape(channels, rows, -1, block // 4, columns)
    return positions.transpose(0, 2, 1, 4, 3).ravel()


def _subtract_means(images: np.ndarray, tiled: np.ndarray) -> None:
    """Subtract each image's mean from its tiles, in place. Pixels that the tiles leave out count in the mean."""
    flat = tiled.reshape(len(tiled), -1)
    all_pixels = flat
    if flat.size != images.size:
        all_pixels = images.reshape(len(images), -1).astype(np.float32)
    means = np.einsum("ij->i", all_pixels) / all_pixels.shape[1]
    flat -= means[:, None]


def _write_bfloat16(floats: np.ndarray, target: np.ndarray, needs_rounding: bool) -> None:
    """Write float32 numbers as bfloat16, which is the upper half of their bits. It may change `floats`."""
    if needs_rounding:
        floats.view(np.uint32)[...] += HALF_A_BFLOAT16_STEP
    halves = floats.view(np.uint16).reshape(1, -1, 2)
    upper_halves = target.reshape(1, -1)
    lower_halves = np.empty_like(upper_halves)
    cv2.split(halves, [lower_halves, upper_halves])  # It is faster than NumPy's strided copy.
