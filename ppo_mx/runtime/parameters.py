"""Gluon's parameters as a user's own autograd needs them: with weights in them, and gradients that add up."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ppo_mx.arrays import Arrays, Shapes
from ppo_mx.runtime.engine import FlatArrays, mx
from ppo_mx.runtime.model import Model

Check = Callable[[Any], None]
_GLUON_DATA = mx.gluon.Parameter.data


@contextmanager
def checking_parameters(check: Check | None) -> Iterator[None]:
    """Call `check` on each Gluon parameter that a layer reads within the block. None suspends an outer check."""

    def data(parameter: Any, ctx: Any = None) -> Any:
        if check is not None:
            check(parameter)
        return _GLUON_DATA(parameter, ctx)

    outer = mx.gluon.Parameter.data  # Gluon cannot list the blocks that a gradient reached, so we watch the reads.
    mx.gluon.Parameter.data = data
    try:
        yield
    finally:
        mx.gluon.Parameter.data = outer


@dataclass
class FlatWeights:
    """A block's trained weights in the form in which an optimiser finds those of a `Model`."""

    trained: FlatArrays
    parameters: dict[str, Any]
    context: Any
    version: int = 0


class Parameters:
    """Gluon parameters by name. One whose layer has not run yet may have no shape, and is left out until it has."""

    def __init__(self, by_name: Mapping[str, Any], context: Any) -> None:
        self.by_name = dict(by_name)
        self.context = context
        self.trained = {name: parameter for name, parameter in by_name.items() if parameter.grad_req != "null"}

    def trained_shapes(self) -> Shapes:
        return {name: parameter.shape for name, parameter in self.trained.items() if parameter._data}

    def arrays(self) -> dict[str, Any]:
        """Return the NDArrays themselves."""
        return {name: parameter._data[0] for name, parameter in self.by_name.items() if parameter._data}

    def state(self) -> Arrays:
        """Return a copy of each weight."""
        return {name: array.asnumpy() for name, array in self.arrays().items()}

    def restore(self, weights: Arrays) -> None:
        """Overwrite these weights."""
        self.write({name: mx.nd.array(weight, dtype=weight.dtype) for name, weight in weights.items()})

    def write(self, tensors: Mapping[str, Any]) -> None:
        """Copy NDArrays into these weights. They are never shared, since oneDNN may rearrange a weight in place."""
        with mx.autograd.pause():
            for name, tensor in tensors.items():
                parameter = self.by_name[name]
                if parameter._data:
                    tensor.copyto(parameter._data[0])
                else:
                    parameter.shape = tensor.shape
                    parameter._deferred_init = ()
                    parameter._init_impl(tensor, [self.context])

    def saw_backward(self) -> bool:
        """Return whether a `backward` has reached any of them since the gradients were last taken."""
        return any(parameter._data[0]._fresh_grad for parameter in self.trained.values() if parameter._grad)

    def take_gradients(self) -> Arrays:
        """Return the gradients, and set Gluon's to 0."""
        gradients = {}
        buffers = []
        for name, parameter in self.trained.items():
            if parameter._grad:
                gradients[name] = parameter._grad[0].asnumpy()
                buffers.append(parameter._grad[0])
                parameter._data[0]._fresh_grad = False
        if buffers:
            with mx.autograd.pause():
                mx.nd.reset_arrays(*buffers, num_arrays=len(buffers))
        return gradients


class ModelParameters(Parameters):
    """The parameters of a model's block. The model holds the weights, and lends them to Gluon for a while."""

    def __init__(self, model: Model) -> None:
        for name, parameter in model.parameters.items():
            parameter._data = None
            parameter._grad = None
            parameter.grad_req = "add" if name in model.trained.shapes else "null"
        super().__init__(model.parameters, model.context)
        self._model = model
        self._own_arrays: dict[str, tuple[Any, ...]] = {}

    def load(self) -> None:
        """Give the parameters the model's weights, and the gradients that they had at `store`."""
        for name, own in self._own_arrays.items():  # The eager runtime may have put in arrays of its own.
            parameter = self.by_name[name]
            parameter._data, parameter._grad, parameter._grad_req = own
        self.write({name: buffer.device for name, buffer in self._model.weights.items()})

    def store(self) -> None:
        """Give the model the parameters' weights, which the user may have written."""
        self._model.restore(self.state())
        for name, parameter in self.by_name.items():
            self._own_arrays[name] = (parameter._data, parameter._grad, parameter._grad_req)
