"""A Gluon block from named arrays to named arrays, traced once, with its weights in flat memory."""

import io
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

import numpy as np

from ppo_mx.arrays import STATES, Arrays, Shapes, Tensor
from ppo_mx.errors import InputError
from ppo_mx.parallel.hardware import refuse_oversized
from ppo_mx.runtime import memory
from ppo_mx.runtime.engine import FlatArrays, mx, reason
from ppo_mx.runtime.graph import Graph, spell_out_frozen_batch_norms, with_broadcasting

BYTES_PER_WEIGHT = 64  # Gradients, moments, snapshots, and the SVD of the orthogonal draw.
TRACED_ROWS = 3
"""The batch size with which shapes are inferred. With one row, any shape would broadcast."""


class Function(mx.gluon.Block):
    """A block with no weights, made from a function of F and named tensors."""

    def __init__(self, function: Callable[[Any, Mapping[str, Tensor]], dict[str, Tensor]]) -> None:
        super().__init__()
        self.forward = function


class Model:
    """A network and its weights. Make it with `of_block` to train, or with `of_graph` to run without the code.

    The weights lie in the model's buffers, and not in Gluon's parameters. Each is named by its attribute path,
    such as `network.trunk.0.weight`, since Gluon's own names count the blocks that a process has made.
    """

    def __init__(self, input_shapes: Shapes, context: Any) -> None:
        self.context = context
        self.input_shapes = dict(input_shapes)
        """The shape of one row of each input."""
        self.output_names: list[str] = []
        self.block: Any = None
        self.parameters: dict[str, Any] = {}
        """Gluon's Parameter for each weight."""
        self.symbol: Any = None
        """One step of the block in plain float32. It is None if the block runs only on NDArrays."""
        self.version = 0
        """A count that rises whenever the weights change, so that a runtime knows when its copies are stale."""
        self._memory_layers: list[memory.Memory] = []
        self._paths: dict[str, str] = {}
        """The attribute path for each of Gluon's names."""

    @classmethod
    def of_block(cls, block: Any, input_shapes: Shapes, context: Any, eager: bool = False) -> "Model":
        """Trace `block(F, inputs)`, which returns a dict. The weights are 0 until `initialize` or `restore`."""
        model = cls(input_shapes, context)
        model.block = block
        model._memory_layers = memory.memory_layers(block)
        if model._memory_layers:
            model.input_shapes[STATES] = (memory.state_size(model._memory_layers),)

        parameters = model._collect_parameters()
        if eager:
            shapes = model._trace_or_run(parameters)
        else:
            shapes = model._trace_weights(parameters)
        frozen = set()
        for name, parameter in parameters.items():
            if name in shapes and parameter.grad_req == "null":
                frozen.add(name)
            elif name not in shapes and parameter._data is None:
                with suppress(ValueError):  # Gluon runs a layer even if its result is dropped.
                    parameter.initialize(mx.init.Zero(), context, force_reinit=True)
        model.parameters = {name: parameters[name] for name in shapes}

        count = sum(math.prod(shape) for shape in shapes.values())
        refuse_oversized(count * BYTES_PER_WEIGHT, f"A network of {count:,} weights")
        model._allocate(shapes, frozen)
        return model

    @classmethod
    def of_graph(cls, graph: Mapping[str, Any], weights: Arrays, context: Any) -> "Model":
        """Load what `graph()` returned. The weights have the shapes of `weights`, and are 0 until `restore`."""
        input_shapes = {name: tuple(shape) for name, shape in graph["inputs"].items()}
        model = cls(input_shapes, context)
        model.symbol = mx.sym.load_json(graph["symbol"])
        model.output_names = graph["outputs"]
        model._allocate({name: array.shape for name, array in weights.items()}, frozen=set())
        return model

    def _collect_parameters(self) -> dict[str, Any]:
        """Return the block's parameters by attribute path, and note the paths of Gluon's names."""
        try:
            by_path = self.block._collect_params_with_prefix()
            by_gluon_name = self.block.collect_params()
        except ValueError as error:
            raise InputError(f"The network's parameters cannot be collected: {error}") from None
        self._paths = {parameter.name: path for path, parameter in by_path.items()}
        return {self._paths.get(name, name): parameter for name, parameter in by_gluon_name.items()}

    def _allocate(self, shapes: Shapes, frozen: set[str]) -> None:
        trained_shapes = {name: shape for name, shape in shapes.items() if name not in frozen}
        frozen_shapes = {name: shape for name, shape in shapes.items() if name in frozen}
        self.trained = FlatArrays(trained_shapes, self.context)
        self._frozen = FlatArrays(frozen_shapes, self.context)
        self.weights = self.trained.parts | self._frozen.parts

    # Calling and tracing the block

    def call(self, F: Any, inputs: Mapping[str, Tensor], sequence_length: int | None = None) -> dict[str, Tensor]:
        """Run the block along whole sequences, or for one step of each row, which also gives the next `states`."""
        recurrent_pass = memory.RecurrentPass(self._memory_layers, inputs, sequence_length)
        with recurrent_pass.active():
            outputs = self.block(F, inputs)
        if self._memory_layers and not sequence_length:
            return outputs | {STATES: recurrent_pass.next_states(F)}
        return outputs

    def trace(self) -> tuple[Any, list[str]]:
        """Return one step as a Symbol, with Gluon's names for the weights, and the names of its outputs."""
        outputs = self.call(mx.sym, {name: mx.sym.var(name) for name in self.input_shapes})
        symbol = mx.sym.Group(list(outputs.values()))
        return with_broadcasting(symbol, self._batch_shapes(TRACED_ROWS)), list(outputs)

    def renamed(self, symbol: Any) -> Any:
        """Return a traced Symbol with attribute paths in place of Gluon's names for the weights."""
        graph = Graph(symbol)
        for name, node in graph.variables().items():
            node.name = self._paths.get(name, name)
        spell_out_frozen_batch_norms(graph)
        return graph.symbol()

    def still_traces_alike(self) -> bool:
        """Return whether a new trace equals the first. It does not once a Python value that the block reads changes."""
        with without_prints_and_breakpoints():
            symbol, _ = self.trace()
        return Graph(self.renamed(symbol)).to_json() == Graph(self.symbol).to_json()

    def _trace_weights(self, parameters: Mapping[str, Any]) -> Shapes:
        """Trace the block into `symbol`, and return the shapes of the weights that it uses."""
        symbol, self.output_names = self.trace()
        renamed = self.renamed(symbol)
        if renamed.list_auxiliary_states():
            raise InputError(
                "The network keeps statistics as BatchNorm does, which breaks PPO's ratio. "
                "Use LayerNorm, or freeze the statistics with BatchNorm(use_global_stats=True)."
            )
        arguments = symbol.list_arguments() + symbol.list_auxiliary_states()
        paths = {name: self._paths.get(name, name) for name in arguments if name not in self.input_shapes}
        unknown = sorted(set(paths.values()) - parameters.keys())
        if unknown:
            raise InputError(
                f"The network uses {unknown[0]}, which is not one of its parameters. "
                "Keep layers in attributes or an nn.HybridSequential, and not in a Python list or dict."
            )

        known = {name: shape for name, shape in self._batch_shapes(TRACED_ROWS).items() if name in arguments}
        try:
            inferred, _, of_statistics = symbol.infer_shape_partial(**known)
        except mx.MXNetError as error:
            inputs = ", ".join(f"{name} of {shape}" for name, shape in self.input_shapes.items())
            raise InputError(f"The network cannot take {inputs}: {reason(error)}") from None
        inferred += of_statistics
        shapes = {paths[name]: shape for name, shape in zip(arguments, inferred, strict=True) if name in paths}
        for path, shape in shapes.items():
            if not shape or 0 in shape:
                raise InputError(f"The shape of {path} cannot be inferred. Give it where the parameter is made.")
            given = parameters[path]._data
            if given is not None and given[0].shape != shape:
                raise InputError(f"{path} has the shape {given[0].shape}, but this run needs {shape}.")
        self.symbol = renamed
        return shapes

    def _trace_or_run(self, parameters: Mapping[str, Any]) -> Shapes:
        """Return the weights' shapes from a trace, or else from a first call on NDArrays.

        A block that reads `x.shape` or `x.asnumpy()` cannot be traced, but it can train eagerly.
        """
        try:
            with without_prints_and_breakpoints():
                return self._trace_weights(parameters)
        except InputError:
            raise
        except Exception:
            self.block.hybridize(False)
        for parameter in parameters.values():
            begin_initialization(parameter)
        inputs = {name: mx.nd.zeros(shape) for name, shape in self._batch_shapes(TRACED_ROWS).items()}
        self.output_names = list(self.call(mx.nd, inputs))
        return {name: parameter.shape for name, parameter in parameters.items() if parameter._data is not None}

    # The traced graph

    def graph(self) -> dict[str, Any] | None:
        """Return the graph as data for `of_graph`, or None if the block cannot run without its code."""
        if self.symbol is None:
            return None
        graph = Graph(self.symbol)
        if any(node.op == "Custom" for node in graph.nodes()):
            return None
        inputs = {name: list(shape) for name, shape in self.input_shapes.items()}
        return {"symbol": graph.to_json(), "inputs": inputs, "outputs": self.output_names}

    def subgraph(self, names: Sequence[str]) -> Graph:
        """Return an editable graph that computes only the named outputs."""
        graph = Graph(self.symbol)
        graph.outputs = [graph.outputs[self.output_names.index(name)] for name in names]
        return graph

    def layers_only_for(self, name: str) -> int:
        """Count the dense and convolutional layers that an output needs beyond those of `outputs` and the states."""
        if self.symbol is None:
            return 1
        acting = [output for output in self.output_names if output in ("outputs", STATES)]
        return len(self.subgraph([*acting, name]).layers()) - len(self.subgraph(acting).layers())

    def shapes(self, rows: int) -> Shapes:
        """Return the shapes of the graph's inputs and weights, for a batch of that many rows."""
        return self._batch_shapes(rows) | {name: weight.host.shape for name, weight in self.weights.items()}

    def _batch_shapes(self, rows: int) -> Shapes:
        return {name: (rows, *shape) for name, shape in self.input_shapes.items()}

    # The weights

    def initialize(self, seed: int) -> None:
        """Draw the weights with Gluon's initialisers. Weights and initialisers that a factory has set are kept."""
        mx.random.seed(seed)
        weights = {}
        for name, buffer in self.weights.items():
            parameter = self.parameters[name]
            parameter.shape = buffer.host.shape
            parameter.grad_req = "null"
            begin_initialization(parameter)
            parameter._finish_deferred_init()
            weights[name] = parameter.data().asnumpy()
            parameter._data = None  # Free Gluon's copy.
        self.restore(weights)

    @contextmanager
    def perturbed(self, seed: int) -> Iterator[None]:
        """Add noise to the weights for a check. A weight that begins at 0 would hide the layers behind it."""
        weights = self.state()
        rng = np.random.default_rng(seed)
        noisy = dict(weights)
        for name, array in weights.items():
            if name in self._frozen.shapes and array.any():  # It may be a variance, which must stay positive.
                continue
            scale = 0.1 * (array.std() or 1)
            noisy[name] = array + scale * rng.standard_normal(array.shape, np.float32)
        self.restore(noisy)
        try:
            yield
        finally:
            self.restore(weights)

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.trained.whole.download()).all())

    def state(self) -> Arrays:
        """Return a copy of every weight."""
        return self.trained.state() | self._frozen.state()

    def restore(self, weights: Arrays) -> None:
        """Overwrite every weight. The names and shapes must be the model's own."""
        expected = self.trained.shapes | self._frozen.shapes
        given = {name: array.shape for name, array in weights.items()}
        different = [name for name in expected | given if expected.get(name) != given.get(name)]
        if different:
            raise InputError(
                f"The saved weights do not fit the network that the config describes, at {min(different)}."
            )
        self.trained.restore(weights)
        self._frozen.restore(weights)
        self.version += 1


def begin_initialization(parameter: Any) -> None:
    """Initialise a parameter that its factory has not. By default a matrix is orthogonal, and a vector uniform."""
    if parameter._data is not None or parameter._deferred_init:
        return
    if parameter.shape is not None and len(parameter.shape) < 2:
        default = mx.init.Uniform()
    else:
        default = mx.init.Orthogonal(scale=math.sqrt(2), rand_type="normal")
    parameter.initialize(ctx=mx.cpu(), default_init=default)


@contextmanager
def without_prints_and_breakpoints() -> Iterator[None]:
    """Silence a block while it is traced. Whoever debugs it eagerly wants to see numbers, and not Symbols."""
    hook = sys.breakpointhook
    sys.breakpointhook = lambda *arguments, **keywords: None
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        sys.breakpointhook = hook
