"""What lies behind the members of `Learner` that serve an update in plain Gluon. The default update never comes here.

While a user's function runs, the network's weights are lent to Gluon's parameters. They go back to the model for an
optimiser step, for whatever else the learner does, and when the function ends.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from ppo_mx import seeds
from ppo_mx.algorithm import loss_data
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.architecture import recorded_features
from ppo_mx.algorithm.minibatches import rows_in
from ppo_mx.arrays import (
    OBSERVATIONS,
    SEQUENCE_STARTS,
    Arrays,
    LossData,
    Minibatch,
    Tensor,
    grouped,
    take,
    to_numpy,
)
from ppo_mx.config import references
from ppo_mx.errors import InputError, RunError, suggest
from ppo_mx.parallel.ranks import Ranks
from ppo_mx.runtime import memory
from ppo_mx.runtime.blocks import copy_block
from ppo_mx.runtime.engine import Buffer, FlatArrays, mx
from ppo_mx.runtime.hybrid import Hybrid
from ppo_mx.runtime.model import begin_initialization
from ppo_mx.runtime.optimizers import Optimizers, ShardedOptimizer
from ppo_mx.runtime.parameters import FlatWeights, ModelParameters, Parameters, checking_parameters

Successors = Callable[[str, Arrays, np.ndarray], np.ndarray]
"""Returns the raw observation, or the part of that name, which followed those rows of the samples."""
NETWORK = ""
"""The network's name among the blocks, and the key of its optimiser."""


class Network(mx.gluon.Block):
    """The network as a user gets it. It has the attributes of the run's block, and is called as that is.

    Its parameters are all of the agent's weights: those of the distribution and of a central critic too.
    """

    def __init__(self, policy_block: Any, parameters: Parameters) -> None:
        super().__init__()
        self._weights = parameters
        self._call = policy_block.forward
        for name, child in policy_block._children.items():
            super().__setattr__(name, child)
        self._hook_tables: list[Any] = []
        self.apply(lambda layer: self._hook_tables.extend([layer._forward_hooks, layer._forward_pre_hooks]))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "network":
            raise AttributeError(name)
        return getattr(self.network, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise InputError(f"The network is traced, so its {name} cannot be set. Write to its parameters instead.")
        super().__setattr__(name, value)

    def forward(self, observations: Any) -> Any:
        with checking_parameters(None):  # Gluon also runs the layers whose results the agent drops.
            return self.network(observations)

    def collect_params(self, select: str | None = None) -> Any:
        weights = set(self._weights.by_name.values())
        found = mx.gluon.ParameterDict()
        found.update({name: one for name, one in super().collect_params(select).items() if one in weights})
        return found

    def _collect_params_with_prefix(self, prefix: str = "") -> dict[str, Any]:
        return dict(self._weights.by_name)

    def hybridize(self, active: bool = True, **options: Any) -> None:
        """Do nothing, since `learner.forward` is hybridized already."""

    def _has_hooks(self) -> bool:
        return any(self._hook_tables)

    def _run(self, F: Any, inputs: Mapping[str, Tensor], sequence_length: int | None) -> dict[str, Tensor]:
        """Return the block's results, and what an ActorCritic's heads have read."""
        recurrent_pass = memory.RecurrentPass(memory.memory_layers(self), inputs, sequence_length)
        with recurrent_pass.active(), recorded_features(self.network) as features, checking_parameters(None):
            results = self._call(F, inputs)
        if "central_critic" in self._children:
            features.pop("value_features", None)
        return features | results


class _SeededInitializer(mx.init.Initializer):
    """Draws one weight from a seed of its own, so it is the same on all workers whenever its layer first runs."""

    def __init__(self, default: Any, seed: int, afterwards: Callable[[], None]) -> None:
        super().__init__()
        self._seed = seed
        self._afterwards = afterwards
        self._default = default

    def __call__(self, description: Any, array: Tensor) -> None:
        mx.random.seed(self._seed)
        with seeds.seeded_globals(self._seed, 0):
            mx.init.create(self._default)(description, array)
        self._afterwards()


class PlainGluon:
    """The network's parameters, the user's blocks and copies, and their gradients."""

    def __init__(self, agent: Agent, ranks: Ranks, optimizers: Optimizers, seed_mxnet: Callable[[], None]) -> None:
        self._agent = agent
        self._ranks = ranks
        self._optimizers = optimizers
        self._seed_mxnet = seed_mxnet
        self._blocks: dict[str, Any] = {}
        """The network once it is used, its copies and the user's blocks."""
        self._parameters: dict[str, Parameters] = {}
        self._block_optimizers: dict[str, Any] = {}
        self._waiting: dict[str, Arrays] = {}
        """The weights of blocks that this process has not asked for yet."""
        self._trained: set[Any] = set()
        self._hybrids: dict[Any, Hybrid] = {}
        self._loan: ExitStack | None = None
        self._may_lend = True
        self.begin_iteration()

    @property
    def is_used(self) -> bool:
        return bool(self._blocks)

    def begin_iteration(self) -> None:
        self._asked_for: set[str] = set()
        self._rows = 0  # Those of the minibatches since the gradients were last taken.
        self._share = 1 / self._ranks.count

    # Lending the weights to Gluon

    def lend(self) -> None:
        """Put the network's weights into Gluon's parameters, unless they are there."""
        if self._loan is not None:
            return
        if not self._may_lend:
            raise InputError("A loss in learner.fit cannot use the learner's blocks. Train them with learner.forward.")
        model = self._agent.model
        if not self.is_used:
            self._network_parameters = ModelParameters(model)
            self._add(NETWORK, Network(model.block, self._network_parameters), self._network_parameters)
        self._network_parameters.load()
        self._loan = ExitStack()
        self._loan.enter_context(checking_parameters(self._refuse_unregistered))
        self._loan.callback(self._network_parameters.store)

    def take_back(self) -> None:
        if self._loan is not None:
            self._loan.close()
            self._loan = None

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Surround a user's function, which may have kept `learner.network` from an earlier call."""
        outer = self._may_lend
        self._may_lend = True
        if self.is_used:
            self.lend()
        try:
            yield
        finally:
            self.take_back()
            self._may_lend = outer

    @contextmanager
    def taken_back(self) -> Iterator[None]:
        """Surround what reads or writes the model's own weights."""
        was_lent = self._loan is not None
        outer = self._may_lend
        self.take_back()
        self._may_lend = False
        try:
            with mx.autograd.pause():
                yield
        finally:
            self._may_lend = outer
            if was_lent:
                self.lend()

    def _refuse_unregistered(self, parameter: Any) -> None:
        if mx.autograd.is_recording() and parameter not in self._trained and parameter.grad_req != "null":
            raise InputError(
                f"{parameter.name} is used under autograd.record(), but its block is not registered, so it would be "
                "neither trained nor saved. Use the block that learner.block(name, factory) returns, add the layer "
                "with add_head, or call it under autograd.pause()."
            )

    def share_weights(self) -> None:
        """Give all workers the leader's weights, after a user's function that may have written some."""
        ranks = self._ranks
        if ranks.count == 1 or not ranks.sum(self.is_used):
            return
        message: Any = None
        if ranks.is_leader:
            message = (self._agent.model.state(), self.state())
        weights, blocks = ranks.scatter([message] * ranks.count)
        if not ranks.is_leader:
            self._agent.model.restore(weights)
            self.restore(blocks)

    def check_update(self) -> None:
        """Refuse an update that has left gradients behind, or weights that are not finite."""
        if not self.is_used:
            return
        with self.lent():
            self.check_frozen()
            for name, parameters in self._parameters.items():
                if any(gradient.any() for gradient in parameters.take_gradients().values()):
                    raise InputError(
                        f"The update called backward, but never applied the gradients of {_title(name)}. Call "
                        "learner.apply_gradients(), which takes the place of a gluon.Trainer."
                    )
                if not all(np.isfinite(weight).all() for weight in parameters.state().values()):
                    raise RunError(f"The weights of {_title(name)} became NaN or infinite.")

    # Blocks

    def network(self) -> Network:
        self.lend()
        return self._blocks[NETWORK]

    def copy_network(self, name: str) -> Network:
        self.lend()
        self._check_name(name, is_copy=True)
        if name not in self._blocks:
            model = self._agent.model
            block = copy_block(model.block)
            copies = block.collect_params()
            copies.setattr("grad_req", "null")
            parameters = Parameters({path: copies[one.name] for path, one in model.parameters.items()}, model.context)
            self._add(name, Network(block, parameters), parameters)
        return self._blocks[name]

    def block(self, name: str, factory: Callable[..., Any], optimizer: Any) -> Any:
        self.lend()
        self._check_name(name, is_copy=False)
        if name not in self._blocks:
            seed = self._seed_for(name)
            mx.random.seed(seed)
            with mx.autograd.pause(), seeds.seeded_globals(seed, 0):
                self._add(name, *self._build(name, factory))
            self._block_optimizers[name] = optimizer
        if name not in self._asked_for:  # A resumed run builds the block here, so every iteration seeds afresh here.
            self._asked_for.add(name)
            self._seed_mxnet()
        return self._blocks[name]

    def _check_name(self, name: str, is_copy: bool) -> None:
        if not str(name).isidentifier() or name in self._agent.model.block._children:
            raise InputError(
                f"A block cannot be named {name!r}. "
                "Use a Python identifier that is not the first part of any weight's name."
            )
        if name in self._blocks and isinstance(self._blocks[name], Network) != is_copy:
            raise InputError(f"learner.block and learner.copy_network were both given the name {name!r}.")

    def _build(self, name: str, factory: Callable[..., Any]) -> tuple[Any, Parameters]:
        """Return a copy of the factory's block, so that the runs of one process never share weights."""
        agent = self._agent
        if isinstance(factory, mx.gluon.Block) or not callable(factory):
            raise InputError("learner.block takes a function that builds the block, such as lambda: nn.Dense(1).")
        shapes = grouped(agent.spaces.observations.shapes, OBSERVATIONS)
        if agent.spaces.observations.in_parts:
            shapes = dict(shapes.items())
        offered = {"config": agent.config, "action_space": agent.spaces.actions.space, "observation_shape": shapes}
        block = references.call_by_name(factory, offered)
        if not isinstance(block, mx.gluon.Block):
            raise InputError(f"The factory of {_title(name)} must return a Gluon block, not {type(block).__name__}.")

        hybridized = []
        block.apply(lambda layer: hybridized.append(getattr(layer, "_active", False)))
        block = copy_block(block)
        layers: list[Any] = []
        block.apply(layers.append)
        for layer, is_hybridized in zip(layers, hybridized, strict=True):
            if is_hybridized:
                layer.hybridize()

        paths = {parameter: path for path, parameter in block._collect_params_with_prefix().items()}
        by_name = {}
        for index, parameter in enumerate(block.collect_params().values()):
            path = f"{name}.{paths.get(parameter, index)}"
            by_name[path] = parameter
            self._initialize(parameter, self._seed_for(path))
        return block, Parameters(by_name, agent.model.context)

    def _initialize(self, parameter: Any, seed: int) -> None:
        """Let a parameter's gradients add up, and draw its weights as a network's: now, or once it has a shape."""
        context = self._agent.model.context
        if parameter.grad_req != "null":
            parameter.grad_req = "add"
        begin_initialization(parameter)
        parameter.reset_ctx(context)
        if parameter._deferred_init:
            own, contexts, default, data = parameter._deferred_init
            parameter._deferred_init = (own, contexts, _SeededInitializer(default, seed, self._seed_mxnet), data)

    def _seed_for(self, name: str) -> int:
        return seeds.integer_seed(self._agent.config.seed, seeds.Stream.BLOCKS, *name.encode())

    def _add(self, name: str, block: Any, parameters: Parameters) -> None:
        self._blocks[name] = block
        self._parameters[name] = parameters
        self._trained.update(parameters.trained.values())
        if name in self._waiting:
            self._restore_block(name, self._waiting.pop(name))

    def state(self) -> dict[str, Arrays]:
        """Return the weights of the user's blocks and of the network's copies."""
        return self._waiting | {name: one.state() for name, one in self._parameters.items() if name != NETWORK}

    def restore(self, state: Mapping[str, Arrays]) -> None:
        for name, weights in state.items():
            if name in self._parameters:
                self._restore_block(name, weights)
            else:
                self._waiting[name] = weights

    def _restore_block(self, name: str, weights: Arrays) -> None:
        try:
            self._parameters[name].restore(weights)
        except (KeyError, AssertionError, mx.MXNetError):
            raise InputError(f"The saved weights of {_title(name)} do not fit the block that is built now.") from None

    # Minibatches, and the forward pass

    def minibatches(
        self, arrays: Arrays, sequences: np.ndarray, batches: Iterator[np.ndarray], successors: Successors | None
    ) -> Iterator[Minibatch]:
        """Return a minibatch for each array of rows in `batches`. All workers must call this.

        MXNet has no empty arrays, so a worker with no rows of a minibatch gets a stand-in, which counts for none.
        """
        length = sequences.shape[1]
        first_rows = rows_in(sequences[:1])
        offers = self._ranks.gather((len(first_rows), take(arrays, first_rows)))
        count, stand_in = next(offer for offer in offers if offer[0])

        def generate() -> Iterator[Minibatch]:
            for rows in batches:
                self._rows += len(rows)
                if len(rows):
                    yield self._minibatch(arrays, rows, length, successors)
                else:
                    yield self._minibatch(stand_in, np.arange(count), length, None)
            if not any(parameters.saw_backward() for parameters in self._parameters.values()):
                self._rows = 0  # A loop that only measured must not count in a later gradient's average.

        return generate()

    def _minibatch(self, arrays: Arrays, rows: np.ndarray, length: int, successors: Successors | None) -> Minibatch:
        """Return those rows. Each field becomes an NDArray when it is first read."""
        fields = {name: partial(self._tensor_of_rows, name, array, rows) for name, array in arrays.items()}
        if "advantages" in fields:  # A later minibatch standardises them in another way.
            fields["advantages"] = fields["advantages"]()

        def following(name: str) -> Tensor:
            if successors is None:
                return self._tensor_of_rows(name, arrays[name], rows)
            raw = successors(name, arrays, rows)
            return self._tensor(name, self._agent.normalize({name: raw})[name])

        for name in self._agent.spaces.observations.shapes:
            fields.setdefault(f"next_{name}", partial(following, name))
        minibatch = Minibatch(fields)
        minibatch._source = (arrays, rows, length)
        return minibatch

    def _tensor_of_rows(self, name: str, array: np.ndarray, rows: np.ndarray) -> Tensor:
        if array.ndim == 0:
            return self._tensor(name, np.full(len(rows), array))
        return self._tensor(name, array[rows])

    def _tensor(self, name: str, array: np.ndarray) -> Tensor:
        """Return a float32 NDArray. Observations are scaled as the block gets them."""
        floats = np.multiply(array, loss_data.input_gain(self._agent, name), dtype=np.float32)
        return Buffer(np.ascontiguousarray(floats), self._agent.model.context).device

    def normalize(self, observations: Any) -> Any:
        parts, _ = self._agent.spaces.observations.read(observations)
        tensors = {name: self._tensor(name, part) for name, part in self._agent.normalize(parts).items()}
        return grouped(tensors, OBSERVATIONS)

    def forward(self, minibatch: Minibatch, network: Any, observations: Any) -> LossData:
        agent = self._agent
        if not isinstance(minibatch, Minibatch):
            raise InputError("learner.forward takes a minibatch from learner.minibatches, or a `minibatch | {...}`.")
        if network is None:
            network = self.network()
        if not isinstance(network, Network):
            raise InputError("learner.forward runs learner.network or a learner.copy_network. Call a block yourself.")
        if observations is not None:
            loss_data.refuse_raw_observations(agent, observations, minibatch._arrays)
            minibatch = minibatch | loss_data.observation_parts(agent, observations)

        results = self._run(network, minibatch)
        samples = {name: partial(minibatch._tensor, name) for name in minibatch._arrays if name not in loss_data.HIDDEN}
        for name in ("features", "value_features"):
            if name in samples and name not in agent.model.output_names:
                results.pop(name, None)
        arrays, _, _ = minibatch._source
        data = loss_data.loss_data(mx.nd, agent, results, samples, has_epsilon=bool(arrays["epsilon"].any()))

        # What is computed on first use is recorded if this call is, wherever it is then read.
        scope = mx.autograd.record if mx.autograd.is_recording() else mx.autograd.pause
        for name, field in data._arrays.items():
            if isinstance(field, partial) and name not in samples:
                data._arrays[name] = partial(_within, scope, field)
        data._network = partial(self.forward, minibatch, network)
        return data

    def loss(self, function: Callable[..., Any], data: LossData) -> dict[str, Tensor]:
        if not hasattr(data, "_network"):
            raise InputError("learner.loss takes what learner.forward returns, or a `data | {...}` of that.")
        return loss_data.call_loss(mx.nd, function, self._agent.config, data, data._network)

    def _run(self, network: Network, minibatch: Minibatch) -> dict[str, Tensor]:
        """Return the network's results, from one hybridized operator unless its layers must really be called."""
        agent = self._agent
        arrays, rows, length = minibatch._source
        layout: Arrays = {}
        if agent.has_memory:
            starts = arrays[SEQUENCE_STARTS][rows]
            layout = memory.sequence_layout(starts, length, starts.sum())
        # An input that the user has read may have been changed.
        unread = tuple(name for name in agent.model.input_shapes if isinstance(minibatch._arrays[name], partial))

        def tensor(name: str) -> Tensor:
            if name in layout:
                return self._tensor(name, layout[name])
            if name in unread:
                return Buffer(np.ascontiguousarray(arrays[name][rows], np.float32), agent.model.context).device
            if name in agent.input_gains:
                return minibatch._arrays[name] / agent.input_gains[name]
            return minibatch._arrays[name]

        names = [*agent.model.input_shapes, *layout]
        with agent.model.context, mx.autograd.train_mode():
            if agent.config.eager or network._has_hooks():
                return network._run(mx.nd, {name: tensor(name) for name in names}, length)
            if (unread, length) not in self._hybrids:
                outputs = network._run(mx.sym, {name: mx.sym.var(name) for name in names}, length)
                self._hybrids[unread, length] = Hybrid(agent.model, outputs, unread)
            return self._hybrids[unread, length](network._weights.arrays(), tensor, arrays, rows)

    # Gradients

    def check_frozen(self) -> None:
        """Refuse a weight that has been frozen or thawed, since its optimiser could not follow that."""
        self.lend()
        for parameters in self._parameters.values():
            for name, parameter in parameters.by_name.items():
                if (parameter.grad_req == "null") == (name in parameters.trained):
                    raise InputError(
                        f"The grad_req of {name} has changed since its block was built. Set it in the factory. "
                        "To freeze some layers for a while, use nd.stop_gradient, or learner.fit with `weights`."
                    )

    def take_gradients(self) -> dict[str, Arrays]:
        """Return each block's gradients on this worker, times its share of the rows. All workers must call this."""
        ranks = self._ranks
        shapes = {name: parameters.trained_shapes() for name, parameters in self._parameters.items()}
        reached = [name for name, parameters in self._parameters.items() if parameters.saw_backward()]
        all_shapes, all_reached, all_rows = zip(*ranks.gather((shapes, reached, self._rows)), strict=True)
        if not any(all_reached):
            raise ranks.shared(
                InputError(
                    "There are no gradients to take: no backward has reached the network or a learner.block since "
                    "they were last taken. Compute the loss under autograd.record(), and call its backward()."
                )
            )
        common = [name for name, own in all_shapes[0].items() if all(own == other.get(name) for other in all_shapes)]
        for name in sorted(set().union(*all_reached) - set(common)):
            message = (
                f"Only some workers have built and run {_title(name)}. All workers must do so before it is trained."
            )
            raise ranks.shared(InputError(message))

        if sum(all_rows):  # Otherwise these are more gradients of the same minibatch.
            self._share = self._rows / sum(all_rows)
        self._rows = 0
        taken = {name: self._parameters[name].take_gradients() for name in common if shapes[name]}
        if self._share != 1:
            for gradients in taken.values():
                for gradient in gradients.values():
                    gradient *= self._share
        return taken

    def read_gradients(self, given: Any) -> dict[str, Arrays]:
        """Check a user's gradients, and return them as `take_gradients` does."""
        if not isinstance(given, Mapping) or not given:
            raise InputError("apply_gradients takes a dict of arrays by name, as learner.gradients() returns.")
        shapes = {name: parameters.trained_shapes() for name, parameters in sorted(self._parameters.items())}
        known = [path for block_shapes in shapes.values() for path in block_shapes]
        unknown = [path for path in given if path not in known]
        if unknown:
            raise InputError(f"There is no trained weight named {unknown[0]!r}.{suggest(str(unknown[0]), known)}")

        by_block: dict[str, Arrays] = {}
        for name, block_shapes in shapes.items():
            if block_shapes.keys().isdisjoint(given):
                continue
            by_block[name] = {}
            for path, shape in block_shapes.items():
                if path not in given:
                    raise InputError(f"The gradients lack {path}. Give one for each weight of {_title(name)}, or none.")
                gradient = to_numpy(given[path])
                if gradient.shape != shape:
                    raise InputError(f"The gradient of {path} must have the shape {shape}, not {gradient.shape}.")
                by_block[name][path] = gradient / self._ranks.count
        return by_block

    def apply(self, by_block: Mapping[str, Arrays], step: Callable[[str, ShardedOptimizer], None]) -> None:
        """Hand each block's gradients to its optimiser, unless they are 0 on all workers, and let `step` use it."""
        for name, gradients in by_block.items():
            if not self._ranks.sum(any(gradient.any() for gradient in gradients.values())):
                continue
            parameters = self._parameters[name]
            optimizer = self._optimizer_of(name)
            flat = optimizer.weights.trained
            with mx.autograd.pause():
                flat.restore(parameters.state())
                optimizer.gradients.restore(gradients)
                step(name, optimizer)
            parameters.write({path: part.device for path, part in flat.parts.items()})

    def _optimizer_of(self, name: str) -> ShardedOptimizer:
        if name == NETWORK:
            return self._optimizers[NETWORK]
        key = f"block:{name}"
        parameters = self._parameters[name]
        shapes = parameters.trained_shapes()
        if key not in self._optimizers:
            weights = FlatWeights(FlatArrays(shapes, parameters.context), parameters.by_name, parameters.context)
            self._optimizers.add(key, weights, self._block_optimizers[name])
        late = shapes.keys() - self._optimizers[key].gradients.shapes.keys()
        if late:
            message = f"{min(late)} got its shape only after its block's first optimiser step. Give its layer in_units."
            raise self._ranks.shared(InputError(message))
        return self._optimizers[key]


def _within(scope: Callable[[], Any], compute: Callable[[], Tensor]) -> Tensor:
    with scope():
        return compute()


def _title(name: str) -> str:
    if name == NETWORK:
        return "the network"
    return f"the block {name!r}"
