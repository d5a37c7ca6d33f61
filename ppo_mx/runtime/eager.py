"""What a runtime does, and the simplest one: Gluon's autograd on NDArrays. It is the fast path's reference."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from ppo_mx.arrays import SEQUENCE_STARTS, Arrays, Tensor, row_count, take
from ppo_mx.runtime.engine import FlatArrays, mx
from ppo_mx.runtime.memory import sequence_layout
from ppo_mx.runtime.model import Model

Tensors = Mapping[str, Tensor]
Forward = Callable[[Tensors], Tensors]
"""A forward pass of the block. It picks its inputs from a batch's arrays, and returns its outputs."""
Loss = Callable[[Any, Forward, Tensors], Tensors]
"""A function of F, the forward pass and a batch. It returns terms of shape (B,), and the first is minimised."""


class Gradient(Protocol):
    """A loss that is ready to be differentiated on minibatches."""

    def __call__(self, batch: Arrays, rows: np.ndarray, weight: float) -> dict[str, float]:
        """Return each term's sum over those rows, times `weight`, and leave the first one's gradient on the host.

        An array with no axes holds for every row, and the loss sees it as (B,). If it is 0 in the first call,
        it must stay 0. Given the very same `rows` object as in the last call, the batch is taken to be unchanged.
        """


class Runtime(Protocol):
    """What the algorithm asks of MXNet."""

    def outputs(self, inputs: Arrays, names: Sequence[str]) -> Arrays:
        """Return the named outputs of one step of the block, for any number of rows."""

    def gradient(
        self, loss: Loss, gradients: FlatArrays, sequence_length: int | None, names: Collection[str]
    ) -> Gradient:
        """Return a function that writes the loss's gradient into `gradients`. Weights not in `names` get 0."""


class Eager:
    """The runtime that calls the block and the loss on real numbers each time, so they can be debugged."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._loaded_version = -1
        model.block.hybridize(False)

    def outputs(self, inputs: Arrays, names: Sequence[str]) -> Arrays:
        self._load_weights()
        with self._model.context, mx.autograd.train_mode():
            outputs = self._model.call(mx.nd, self._to_tensors(inputs, row_count(inputs)))
        return {name: outputs[name].asnumpy() for name in names}

    def terms(self, loss: Loss, batch: Arrays) -> Arrays:
        """Return the loss's terms for each row, as if every row began a sequence."""
        model = self._model
        self._load_weights()
        first_input = next(iter(model.input_shapes))
        inputs = self._to_tensors(batch, len(batch[first_input]))
        with model.context, mx.autograd.train_mode():
            terms = loss(mx.nd, partial(model.call, mx.nd), inputs)
        return {name: term.asnumpy() for name, term in terms.items()}

    def gradient(
        self, loss: Loss, gradients: FlatArrays, sequence_length: int | None, names: Collection[str]
    ) -> Gradient:
        model = self._model
        forward = partial(model.call, mx.nd, sequence_length=sequence_length)

        def compute(batch: Arrays, rows: np.ndarray, weight: float) -> dict[str, float]:
            self._load_weights()
            minibatch = take(batch, rows)
            if sequence_length:
                starts = minibatch[SEQUENCE_STARTS]
                minibatch |= sequence_layout(starts, sequence_length, starts.sum())
            inputs = self._to_tensors(minibatch, len(rows))
            for name in names:  # Gluon leaves an old gradient on a weight that the loss does not reach.
                model.parameters[name].zero_grad()

            with model.context, mx.autograd.record():
                terms = loss(mx.nd, forward, inputs)
                sums = {name: term.sum() * weight for name, term in terms.items()}
            objective = next(iter(sums.values()))
            objective.backward()

            found = dict.fromkeys(gradients.shapes, np.zeros(()))
            for name in names:
                found[name] = model.parameters[name].grad().asnumpy()
            gradients.restore(found)
            return {name: float(total.asscalar()) for name, total in sums.items()}

        return compute

    def _load_weights(self) -> None:
        """Give Gluon's parameters the model's weights. They get copies, since oneDNN may rearrange one in place."""
        model = self._model
        if self._loaded_version == model.version:
            return
        for name, parameter in model.parameters.items():
            weight = model.weights[name].host
            parameter._data = None
            parameter.shape = weight.shape
            parameter.grad_req = "write" if name in model.trained.shapes else "null"
            parameter._deferred_init = ()
            parameter._init_impl(mx.nd.array(weight), [model.context])
        self._loaded_version = model.version

    def _to_tensors(self, arrays: Arrays, count: int) -> dict[str, Tensor]:
        """Return float32 NDArrays. An array with no axes is repeated for `count` rows."""
        tensors = {}
        for name, array in arrays.items():
            if array.ndim == 0:
                array = np.full(count, array)
            tensors[name] = mx.nd.array(array, self._model.context, np.float32)
        return tensors
