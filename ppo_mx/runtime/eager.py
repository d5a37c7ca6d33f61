"""Plain Gluon autograd on NDArrays. It is the reference for the compiled path."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from ppo_mx.arrays import SEQUENCE_STARTS, Arrays, take
from ppo_mx.runtime.buffers import FlatArrays
from ppo_mx.runtime.engine import mx
from ppo_mx.runtime.interface import Gradient, Loss
from ppo_mx.runtime.memory import sequence_layout
from ppo_mx.runtime.model import Model


def to_tensors(arrays: Arrays, count: int, context: Any = None) -> dict[str, Any]:
    whole = {name: np.full(count, array) if array.ndim == 0 else array for name, array in arrays.items()}
    return {name: mx.nd.array(array, context, np.float32) for name, array in whole.items()}


class Eager:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._version = -1
        model.block.hybridize(False)

    def _load_weights(self) -> None:
        """Gluon gets copies, since oneDNN may rearrange a weight in place."""
        model = self._model
        if self._version != model.version:
            for name, parameter in model.parameters.items():
                parameter._data = None
                parameter.shape = model.weights[name].host.shape
                parameter.grad_req = "write" if name in model.trained.shapes else "null"
                parameter._deferred_init = ()
                parameter._init_impl(mx.nd.array(model.weights[name].host), [model.context])
            self._version = model.version

    def outputs(self, inputs: Arrays, names: Sequence[str]) -> Arrays:
        self._load_weights()
        with self._model.context, mx.autograd.train_mode():
            outputs = self._model.call(mx.nd, to_tensors(inputs, 0, self._model.context))
        return {name: outputs[name].asnumpy() for name in names}

    def terms(self, loss: Loss, batch: Arrays) -> Arrays:
        """Each row's own, as if it began a sequence."""
        self._load_weights()
        inputs = to_tensors(batch, len(batch[next(iter(self._model.input_shapes))]), self._model.context)
        with self._model.context, mx.autograd.train_mode():
            terms = loss(mx.nd, partial(self._model.call, mx.nd), inputs)
        return {name: term.asnumpy() for name, term in terms.items()}

    def gradient(
        self, loss: Loss, gradients: FlatArrays, sequence_length: int | None, names: Collection[str]
    ) -> Gradient:
        model = self._model

        def compute(batch: Arrays, rows: np.ndarray, weight: float) -> dict[str, float]:
            self._load_weights()
            arrays = take(batch, rows)
            if sequence_length:
                arrays |= sequence_layout(arrays[SEQUENCE_STARTS], sequence_length, arrays[SEQUENCE_STARTS].sum())
            inputs = to_tensors(arrays, len(rows), model.context)
            for name in names:  # Gluon leaves an old gradient on a weight that the loss does not reach.
                model.parameters[name].zero_grad()
            with model.context, mx.autograd.record():
                terms = loss(mx.nd, partial(model.call, mx.nd, sequence_length=sequence_length), inputs)
                sums = {name: term.sum() * weight for name, term in terms.items()}
            next(iter(sums.values())).backward()
            gradients.restore(
                {
                    name: model.parameters[name].grad().asnumpy() if name in names else np.zeros(())
                    for name in gradients.shapes
                }
            )
            return {name: float(total.asscalar()) for name, total in sums.items()}

        return compute
