"""What the algorithm asks of MXNet. `eager.py` answers in plain Gluon, and `compiled/` answers fast."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ppo_mx.arrays import Arrays

Tensors = Mapping[str, Any]
Forward = Callable[[Tensors], Tensors]
"""A pass of the block, from its inputs among a batch's arrays to its outputs."""
Loss = Callable[[Any, Forward, Tensors], Tensors]
"""From F, the block and a batch's arrays to terms of shape (B,). The first is minimised."""


class Gradient(Protocol):
    def __call__(self, batch: Arrays, rows: np.ndarray, weight: float) -> dict[str, float]:
        """Each term's sum over those rows, times `weight`. The first one's gradient is left on the host.

        An array with no axes holds for every row, and the loss sees it as (B,).
        Given the very same `rows` object as in the last call, the batch is taken to be unchanged.
        Those with no axes that are 0 in the first call must stay 0.
        """


class Runtime(Protocol):
    def outputs(self, inputs: Arrays, names: Sequence[str]) -> Arrays:
        """One step of the block, for any number of rows."""

    def gradient(self, loss: Loss, gradients: Any, sequence_length: int | None, names: Collection[str]) -> Gradient:
        """A function that writes into the FlatArrays `gradients`, with 0 for any weight but the named ones."""
