"""A Gluon block from named arrays to named arrays, traced once, with its weights in flat memory."""

import io
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

import numpy as np

from ppo_mx.arrays import STATES, Arrays, Shapes, Tensor
from ppo_mx.errors import InputError
from ppo_mx.parallel.hardware import refuse_oversized
from ppo_mx.runtime import memory
from ppo_mx.runtime.buffers import FlatArrays
from ppo_mx.runtime.engine import mx, reason
from ppo_mx.runtime.graph import Graph, with_broadcasting

BYTES_PER_WEIGHT = 64  # Gradients, moments, snapshots, and the SVD of the orthogonal draw.


class Function(mx.gluon.Block):
    """A block with no weights."""

    def __init__(self, function: Callable[[Any, Mapping[str, Tensor]], dict[str, Tensor]]) -> None:
        super().__init__()
        self.forward = function


class Model:
    """Made from a block for training, or from a stored graph, which needs no code."""

    def __init__(self, input_shapes: Shapes, context: Any) -> None:
        self.context = context
        self.input_shapes = dict(input_shapes)
        """Those of one row."""
        self.block: Any = None
        self.parameters: dict[str, Any] = {}
        self.symbol: Any = None
        """One step of the block in plain float32. None if the block runs only on NDArrays."""
        self.output_names: list[str] = []
        self._layers: list[memory.Memory] = []
        self._paths: dict[str, str] = {}
        self.version = 0
        """It rises whenever the weights change."""

    @classmethod
    def of_block(cls, block: Any, input_shapes: Shapes, context: Any, eager: bool = False) -> "Model":
        """`block(F, inputs)` gives a dict. Its weights are 0 until `initialize` or `restore`."""
        self = cls(input_shapes, context)
        self.block, self._layers = block, memory.memory_layers(block)
        if self._layers:
            self.input_shapes[STATES] = (memory.state_size(self._layers),)
        try:
            by_path = block._collect_params_with_prefix()
            block.collect_params()
        except ValueError as error:
            raise InputError(f"The network's parameters cannot be collected: {error}") from None
        # Gluon numbers its names by the blocks made so far. Attribute paths are the same in any process.
        self._paths = {parameter.name: path for path, parameter in by_path.items()}
        parameters = {self._paths.get(name, name): item for name, item in block.collect_params().items()}
        shapes = self._trace_or_run(parameters) if eager else self._trace_step(parameters)
        self.parameters = {name: parameters[name] for name in shapes}
        for unused in (item for name, item in parameters.items() if name not in shapes and item._data is None):
            with suppress(ValueError):  # Gluon runs a layer even if its result is dropped.
                unused.initialize(mx.init.Zero(), context, force_reinit=True)
        count = sum(map(math.prod, shapes.values()))
        refuse_oversized(count * BYTES_PER_WEIGHT, f"A network of {count:,} weights")
        self._allocate(shapes, {name for name in shapes if parameters[name].grad_req == "null"})
        return self

    @classmethod
    def of_graph(cls, graph: Mapping[str, Any], weights: Arrays, context: Any) -> "Model":
        self = cls({name: tuple(shape) for name, shape in graph["inputs"].items()}, context)
        self.symbol, self.output_names = mx.sym.load_json(graph["symbol"]), graph["outputs"]
        self._allocate({name: array.shape for name, array in weights.items()}, set())
        return self

    def graph(self) -> dict[str, Any] | None:
        """What `of_graph` takes. None if the block cannot run without its code."""
        if self.symbol is None or any(node.op == "Custom" for node in Graph(self.symbol).nodes()):
            return None
        inputs = {name: list(shape) for name, shape in self.input_shapes.items()}
        return {"symbol": Graph(self.symbol).to_json(), "inputs": inputs, "outputs": self.output_names}

    def layers_only_for(self, name: str) -> int:
        """How many dense and convolutional layers an output needs that neither `outputs` nor the states need."""
        if self.symbol is None:
            return 1
        graph, needs = Graph(self.symbol), []
        edges = dict(zip(self.output_names, graph.outputs, strict=True))
        for wanted in ({name}, {"outputs", STATES} & edges.keys()):
            graph.outputs = [edges[each] for each in wanted]
            needs.append(set(graph.nodes()))
        return sum(node.op in ("FullyConnected", "Convolution") for node in needs[0] - needs[1])

    def shapes(self, rows: int) -> Shapes:
        """Of the graph's variables, for a batch of that size."""
        inputs = {name: (rows, *shape) for name, shape in self.input_shapes.items()}
        return inputs | {name: weight.host.shape for name, weight in self.weights.items()}

    def _allocate(self, shapes: Shapes, frozen: set[str]) -> None:
        self.trained = FlatArrays({name: shape for name, shape in shapes.items() if name not in frozen}, self.context)
        self._frozen = FlatArrays({name: shape for name, shape in shapes.items() if name in frozen}, self.context)
        self.weights = self.trained.parts | self._frozen.parts

    def call(self, F: Any, inputs: Mapping[str, Tensor], sequence_length: int | None = None) -> dict[str, Tensor]:
        """One step of each row, which also gives the next `states`; or whole sequences."""
        carrier = memory.Carrier(self._layers, inputs, sequence_length)
        with memory.carrying(carrier):
            outputs = self.block(F, inputs)
        return outputs | {STATES: carrier.new_states(F)} if self._layers and not sequence_length else outputs

    def trace(self) -> tuple[Any, list[str]]:
        """One step as a Symbol, with Gluon's names for the weights, and the names of its outputs."""
        shapes = {name: (3, *shape) for name, shape in self.input_shapes.items()}
        outputs = self.call(mx.sym, {name: mx.sym.var(name) for name in shapes})
        return with_broadcasting(mx.sym.Group(list(outputs.values())), shapes), list(outputs)

    def renamed(self, symbol: Any) -> Any:
        """With our names for the weights."""
        graph = Graph(symbol)
        for name, node in graph.variables().items():
            node.name = self._paths.get(name, name)
        return graph.symbol()

    def still_traces_alike(self) -> bool:
        """False once a Python value that the block reads has changed."""
        return Graph(self.renamed(self.trace()[0])).to_json() == Graph(self.symbol).to_json()

    def _trace_step(self, parameters: Mapping[str, Any]) -> Shapes:
        symbol, self.output_names = self.trace()
        if symbol.list_auxiliary_states():
            raise InputError(
                "The network keeps statistics as BatchNorm does, which breaks PPO's ratio. LayerNorm is safe."
            )
        names = {name: self._paths.get(name, name) for name in symbol.list_arguments() if name not in self.input_shapes}
        for name in sorted(set(names.values()) - parameters.keys()):
            raise InputError(
                f"The network uses {name}, which is none of its parameters. "
                "Keep layers in attributes or an nn.HybridSequential, and not in a Python list or dict."
            )
        used = symbol.list_arguments()
        try:
            given = {name: (3, *shape) for name, shape in self.input_shapes.items() if name in used}
            shapes = dict(zip(used, symbol.infer_shape_partial(**given)[0], strict=True))
        except mx.MXNetError as error:
            shown = ", ".join(f"{name} of {shape}" for name, shape in self.input_shapes.items())
            raise InputError(f"The network cannot take {shown}: {reason(error)}") from None
        for name in (path for name, path in names.items() if not shapes[name] or 0 in shapes[name]):
            raise InputError(f"The shape of {name} cannot be inferred. Give it where the parameter is made.")
        self.symbol = self.renamed(symbol)
        return {path: shapes[name] for name, path in names.items()}

    def _trace_or_run(self, parameters: Mapping[str, Any]) -> Shapes:
        """A block that reads `x.shape` or `x.asnumpy()` has no graph. Gluon learns its shapes from a first call."""
        try:
            with _undisturbed():
                return self._trace_step(parameters)
        except InputError:
            raise
        except Exception:
            self.block.hybridize(False)
        for parameter in parameters.values():
            _begin_initialization(parameter)
        inputs = {name: mx.nd.zeros((3, *shape)) for name, shape in self.input_shapes.items()}
        self.output_names = list(self.call(mx.nd, inputs))
        return {name: parameter.shape for name, parameter in parameters.items() if parameter._data is not None}

    def initialize(self, seed: int) -> None:
        """Draw the weights with Gluon's initialisers. What a factory has set or chosen is kept."""
        mx.random.seed(seed)
        weights = {}
        for name, buffer in self.weights.items():
            parameter = self.parameters[name]
            parameter.shape, parameter.grad_req = buffer.host.shape, "null"
            _begin_initialization(parameter)
            parameter._finish_deferred_init()
            weights[name], parameter._data = parameter.data().asnumpy(), None  # Let go of Gluon's copy.
        self.restore(weights)

    @contextmanager
    def perturbed(self, seed: int) -> Iterator[None]:
        """For checks. A weight that begins at 0 would hide the layers behind it."""
        weights, rng = self.state(), np.random.default_rng(seed)
        noise = {name: rng.standard_normal(array.shape, np.float32) for name, array in weights.items()}
        self.restore({name: array + 0.1 * (array.std() or 1) * noise[name] for name, array in weights.items()})
        try:
            yield
        finally:
            self.restore(weights)

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.trained.whole.download()).all())

    def state(self) -> Arrays:
        return self.trained.state() | self._frozen.state()

    def restore(self, weights: Arrays) -> None:
        shapes = self.trained.shapes | self._frozen.shapes
        for name, _ in sorted(shapes.items() ^ {name: array.shape for name, array in weights.items()}.items()):
            raise InputError(f"The saved weights do not fit the network that the config describes, at {name}.")
        self.trained.restore(weights)
        self._frozen.restore(weights)
        self.version += 1


def _begin_initialization(parameter: Any) -> None:
    if parameter._data is None and not parameter._deferred_init:
        is_vector = parameter.shape is not None and len(parameter.shape) < 2
        default = mx.init.Uniform() if is_vector else mx.init.Orthogonal(scale=math.sqrt(2), rand_type="normal")
        parameter.initialize(ctx=mx.cpu(), default_init=default)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Whoever debugs a block wants to see numbers, and not the Symbols of our trace."""
    hook, sys.breakpointhook = sys.breakpointhook, lambda *arguments, **keywords: None
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        sys.breakpointhook = hook
