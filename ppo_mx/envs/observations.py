"""From an env's observations to the arrays that a network reads."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ppo_mx.errors import InputError


def _looks_like_picture(space: Space[Any]) -> bool:
    return (
        isinstance(space, spaces.Box)
        and len(space.shape) in (2, 3)
        and space.dtype == np.uint8
        and space.high.max() == 255
    )


def _check_flattens(part: Space[Any], whole: Space[Any]) -> None:
    if isinstance(part, spaces.Tuple | spaces.Dict):
        for child in part.values() if isinstance(part, spaces.Dict) else part:
            if _looks_like_picture(child):
                raise InputError(f"The observation space {whole} is not supported: it nests a picture.")
            _check_flattens(child, whole)
    elif not isinstance(part, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise InputError(
            f"The observation space {whole} is not supported. "
            "Use Box, Discrete, MultiDiscrete or MultiBinary, or a Tuple or Dict of them."
        )


class ObservationCodec:
    """Pictures become (channels, height, width) and stay uint8. Anything else becomes a float32 vector."""

    def __init__(self, space: Space[Any], force_picture: bool = False) -> None:
        _check_flattens(space, space)
        self.space = space
        raw_shape = space.shape or ()
        if force_picture and not (isinstance(space, spaces.Box) and len(raw_shape) in (2, 3)):
            raise InputError(f"network conv needs pictures, but the observation space is {space}.")
        self.is_picture = force_picture or _looks_like_picture(space)
        self.channels_last = self.is_picture and len(raw_shape) == 3 and raw_shape[2] < min(raw_shape[:2])
        self.dtype = np.dtype(np.uint8 if self.is_picture and space.dtype == np.uint8 else np.float32)
        self.shape: tuple[int, ...]
        if self.channels_last:
            self.shape = (raw_shape[2], *raw_shape[:2])
        elif self.is_picture:
            self.shape = (1, *raw_shape)[-3:]
        else:
            self.shape = (spaces.flatdim(space),)

    def encode(self, observation: Any) -> np.ndarray:
        """One observation, as a copy: envs may reuse their array."""
        if not isinstance(self.space, spaces.Box):
            return np.asarray(spaces.flatten(self.space, observation), dtype=self.dtype)
        array = np.array(observation, dtype=self.dtype)
        if array.shape != self.space.shape:
            raise InputError(f"An observation has the shape {array.shape}, but the space is {self.space}.")
        return array.transpose(2, 0, 1) if self.channels_last else array.reshape(self.shape)

    def encode_batch(self, observations: Any) -> np.ndarray:
        """A sequence of observations, or a tuple or dict of batches as vector envs give them."""
        if not isinstance(self.space, spaces.Box):
            rows = [self.encode(row) for row in _rows(self.space, observations)]
            return np.array(rows, dtype=self.dtype).reshape(len(rows), *self.shape)
        array = np.asarray(observations, dtype=self.dtype)
        if array.ndim == 0 or array.shape[1:] != self.space.shape:
            raise InputError(
                f"Expected a batch of observations of shape {('B', *self.space.shape)}, got {array.shape}. "
                "For one observation, pass observation[None]."
            )
        return array.transpose(0, 3, 1, 2) if self.channels_last else array.reshape(len(array), *self.shape)


def _rows(space: Space[Any], batch: Any) -> list[Any]:
    if isinstance(space, spaces.Dict) and isinstance(batch, dict):
        columns = [_rows(child, batch[key]) for key, child in space.items()]
        return [dict(zip(space, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(space, spaces.Tuple) and isinstance(batch, tuple):
        return list(zip(*(_rows(child, part) for child, part in zip(space, batch, strict=True)), strict=True))
    if np.isscalar(batch):
        raise InputError(f"Expected a batch of observations, got {batch!r}. For one, pass [observation].")
    return list(batch)
