"""A Gluon block and its action distribution, traced once, with their weights in flat memory."""

import math
import warnings
from typing import Any

import numpy as np

from ppo_mx.algorithm.distributions import Categorical, Gaussian
from ppo_mx.algorithm.network import build_network
from ppo_mx.backend.buffers import FlatArrays
from ppo_mx.backend.compiled.frames import BlockedTiling, Tiling
from ppo_mx.backend.compiled.inference import Inference
from ppo_mx.backend.compiled.program import Program
from ppo_mx.backend.compiled.rewrites import OBSERVATIONS, tile_first_convolution, use_bfloat16
from ppo_mx.backend.engine import Tensor, mx
from ppo_mx.backend.graph import Graph
from ppo_mx.config.settings import Config
from ppo_mx.envs.actions import DiscreteActions
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError

# These give other outputs in the update than when acting, so the ratio would not begin at 1.
UNSTEADY_OPERATORS = {"BatchNorm", "Dropout"}


class PolicyBlock(mx.gluon.HybridBlock):
    """The user's or our network, followed by whatever the distribution learns."""

    def __init__(self, config: Config, spaces: Spaces) -> None:
        super().__init__()
        if isinstance(spaces.actions, DiscreteActions):
            self.distribution = Categorical(spaces.actions.sizes)
        else:
            self.distribution = Gaussian(spaces.actions.size, config.initial_log_std)
        self.network = build_network(config, spaces.observations, self.distribution.network_outputs)
        self._observation_shape = spaces.observations.shape

    def hybrid_forward(self, F: Any, observations: Tensor) -> tuple[Tensor, Tensor]:
        outputs, values = self.network(observations)
        return self.distribution(outputs), values.reshape((-1,))

    def check(self) -> None:
        """Refuse a network that does not keep the contract."""
        batch, width = 3, self.distribution.network_outputs
        results = self.network(mx.sym.var(OBSERVATIONS))
        symbol = mx.sym.Group(list(results)) if isinstance(results, tuple | list) else results
        try:
            _, shapes, _ = symbol.infer_shape(**{OBSERVATIONS: (batch, *self._observation_shape)})
        except mx.MXNetError as error:
            reason = str(error).strip().splitlines()[-1]
            raise InputError(f"The network cannot take observations of {self._observation_shape}: {reason}") from None
        if shapes not in ([(batch, width), (batch,)], [(batch, width), (batch, 1)]):
            raise InputError(
                f"The network must return outputs of shape (B, {width}) and values of shape (B,) or (B, 1). "
                f"For B = {batch} it returned {shapes}."
            )
        for operator in UNSTEADY_OPERATORS.intersection(node.op for node in Graph(symbol).nodes()):
            raise InputError(f"The network uses {operator}, which breaks PPO's ratio. LayerNorm is safe.")


class Model:
    def __init__(self, config: Config, spaces: Spaces, context: Any) -> None:
        self.context = context
        self.observation_shape = spaces.observations.shape
        self._takes_bytes = spaces.observations.dtype == np.uint8
        block = PolicyBlock(config, spaces)
        block.check()
        self.distribution = block.distribution
        # Gluon numbers its names by the blocks made so far. Attribute paths are the same in any process.
        paths = {parameter.name: path for path, parameter in block._collect_params_with_prefix().items()}
        traced = mx.sym.Group(list(block(mx.sym.var(OBSERVATIONS))))
        graph = Graph(traced)
        sizes = traced.infer_shape(**{OBSERVATIONS: (1, *self.observation_shape)})[0]
        shapes = {
            paths.get(name, name): shape
            for name, shape in zip(traced.list_arguments(), sizes, strict=True)
            if name != OBSERVATIONS
        }
        for node in graph.nodes():
            if node.op == "null":
                node.name = paths.get(node.name, node.name)
        self.symbol = graph.symbol()
        """Observations to (outputs, values), in plain float32."""
        self._parameters = {paths.get(name, name): parameter for name, parameter in block.collect_params().items()}
        learns = {name for name in shapes if self._parameters[name].grad_req != "null"}
        self.trained = FlatArrays({name: shape for name, shape in shapes.items() if name in learns}, context)
        self._frozen = FlatArrays({name: shape for name, shape in shapes.items() if name not in learns}, context)
        self._weights = {name: part.device for name, part in (self.trained.parts | self._frozen.parts).items()}
        self.forward = self.inference(bfloat16=False)
        """Observations to distribution outputs, (B, P), and values, (B,)."""

    def optimized(self, bfloat16: bool) -> tuple[Any, Tiling]:
        graph = Graph(self.symbol)
        tiling = tile_first_convolution(graph)
        if bfloat16:
            if tiling.size == BlockedTiling.size and self._takes_bytes:
                tiling = BlockedTiling()
            use_bfloat16(graph, bfloat16_input=isinstance(tiling, BlockedTiling))
        return graph.symbol(), tiling

    def inference(self, bfloat16: bool) -> Inference:
        symbol, tiling = self.optimized(bfloat16)
        return Inference(symbol, self._weights, self.observation_shape, tiling, self.context)

    def program(self, symbol: Any, tiling: Tiling, gradients: FlatArrays) -> Program:
        return Program(symbol, self._weights, self.observation_shape, tiling, self.context, gradients)

    def initialize(self, seed: int) -> None:
        """Draw the weights with Gluon's initialisers: each parameter's own, or else the trunk's."""
        mx.random.seed(seed)
        default = mx.init.Orthogonal(scale=math.sqrt(2), rand_type="normal")
        weights = {}
        for name, shape in (self.trained.shapes | self._frozen.shapes).items():
            parameter = self._parameters.pop(name)  # Let go of Gluon's copy.
            parameter.shape, parameter.grad_req = shape, "null"
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # A factory may have loaded weights already. Those are kept.
                parameter.initialize(ctx=mx.cpu(), default_init=default)
                parameter._finish_deferred_init()
            weights[name] = parameter.data().asnumpy()
        self.restore(weights)

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.trained.whole.download()).all())

    def state(self) -> dict[str, np.ndarray]:
        return self.trained.state() | self._frozen.state()

    def restore(self, weights: dict[str, np.ndarray]) -> None:
        shapes = self.trained.shapes | self._frozen.shapes
        for name, _ in sorted(shapes.items() ^ {name: array.shape for name, array in weights.items()}.items()):
            raise InputError(f"The saved weights do not fit the network that the config describes, at {name}.")
        self.trained.restore(weights)
        self._frozen.restore(weights)
