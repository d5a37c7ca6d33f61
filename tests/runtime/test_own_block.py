"""What a user's block brings is kept, and what would break PPO is refused."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import ppo_mx
from helpers import flatten, new_agent, tiny, weights
from ppo_mx.config.settings import Activation
from ppo_mx.networks import ActorCritic, nn
from ppo_mx.run_folder.folder import RunFolder
from ppo_mx.runtime.engine import mx


class Block(nn.HybridBlock):
    def __init__(self, middle=lambda F, x: x, in_units=0, last=lambda F, x: x):
        super().__init__()
        self.first, self.middle, self.last = nn.Dense(4, in_units=in_units), middle, last
        self.logits, self.value = nn.Dense(2, in_units=4), nn.Dense(1, in_units=4)

    def hybrid_forward(self, F, observations):
        features = self.middle(F, self.first(observations))
        return self.last(F, self.logits(features)), self.value(features)


def initialized(initializer, **options):
    block = Block(**options)
    block.initialize(initializer)
    return block


def test_a_deferred_initialiser_is_honoured():
    state = new_agent(tiny(network_factory=lambda: initialized(mx.init.Constant(0.25)))).model.state()
    assert {value for name, array in state.items() if "weight" in name for value in array.flat} == {0.25}


def test_weights_drawn_in_the_factory_follow_the_seed():
    configs = (tiny(network_factory=lambda: initialized(mx.init.Xavier(), in_units=3), seed=seed) for seed in (1, 1, 2))
    first, again, other = (flatten(new_agent(config).model.state()) for config in configs)
    assert (np.array_equal(first, again), np.array_equal(first, other)) == (True, False)


class Gain(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.gain = self.params.get("gain", shape=(4,))

    def hybrid_forward(self, F, inputs, gain):
        return inputs * (1 - gain)


def with_gain(num_outputs):
    return ActorCritic(num_outputs, Gain, shared_trunk=True)


def test_a_vector_parameter_trains_and_exports(cli, train):
    still, moved = (train(str(rate), network_factory=with_gain, learning_rate=rate) for rate in (0, 0.01))
    gains = [RunFolder(run).read_policy()["weights"]["network.trunk.gain"] for run in (still, moved)]
    assert (gains[0] != gains[1]).all()
    assert cli("export", moved, "--output=policy.onnx").status == 0


class Listed(Block):
    def __init__(self):
        super().__init__(lambda F, x: self.layers[0](x))
        self.layers = [nn.Dense(4)]


@pytest.mark.filterwarnings("ignore:.*unregistered container")
@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: Block(last=lambda F, x: F.softmax(x)), "It must return logits"),
        (Listed, "not in a Python list"),
        (lambda: Block(lambda F, x: x + 0.1 * F.random.normal_like(x)), "different outputs at each call"),
        (lambda: Block(lambda F, x: F.Dropout(x, 0.1)), "different outputs at each call"),
        (lambda: Block(lambda F, x: F.broadcast_sub(x, F.mean(x, axis=0, keepdims=True))), "rest of its batch"),
        (lambda: ActorCritic(2, mx.gluon.contrib.nn.SyncBatchNorm, shared_trunk=True), "keeps statistics"),
    ],
)
def test_it_is_refused_by_its_behaviour(train, factory, message):
    with pytest.raises(ppo_mx.InputError, match=message):
        train(network_factory=factory)


@pytest.mark.parametrize("activation", Activation.__args__)
def test_every_activation_trains_and_exports(cli, train, activation):
    run = train(activation=activation, layer_norm=activation == "relu", total_steps=32)
    assert np.isfinite(weights(run)).all()
    assert cli("export", run, "--output=policy.onnx") == (0, "policy.onnx\n", "")


def test_the_value_has_its_own_sizes():
    shapes = new_agent(tiny(hidden_sizes=[5], value_hidden_sizes=[7, 6])).model.trained.shapes
    assert (shapes["network.policy_head.weight"], shapes["network.value_head.weight"]) == ((2, 5), (1, 6))


@pytest.mark.parametrize("settings", [{}, {"eager": True}, {"memory": "gru", "memory_size": 4}])
def test_the_users_block_is_never_changed(train, settings):
    block = ActorCritic(2, lambda: nn.Dense(4), shared_trunk=True)
    block.initialize(mx.init.Xavier())
    block.hybridize()
    block(mx.nd.ones((1, 4)))
    block.trunk.collect_params().setattr("grad_req", "null")

    def contents():
        return {name: (p.grad_req, p.data().asnumpy().tolist()) for name, p in block.collect_params().items()}

    before, trunk = contents(), block.trunk.weight.data().asnumpy()
    config = tiny(total_steps=32, network_factory=lambda: block, **settings)
    for seed in (1, 2):
        run = ppo_mx.train(config.replace(seed=seed), f"seed{seed}", quiet=True)
        np.testing.assert_array_equal(RunFolder(run).read_policy()["weights"]["network.trunk.weight"], trunk)
    assert contents() == before
    assert block._active


class Enclosing(Block):
    def __init__(self):
        super().__init__(lambda F, x: self.inner(x), last=self.doubled)
        self.inner, self.outer = nn.Dense(4), nn.Dense(2)

    def doubled(self, F, logits):
        return 2 * self.outer(logits)


def test_the_copys_lambdas_and_methods_call_its_own_layers(train):
    fast, eager = (train(str(eager), network_factory=Enclosing, eager=eager, total_steps=32) for eager in (False, True))
    assert weights(eager) == pytest.approx(weights(fast), abs=1e-5)


def with_frozen_statistics(num_outputs, axis, scale):
    norm = nn.BatchNorm(axis, use_global_stats=True, scale=scale, in_channels=2)
    norm.initialize()
    norm.running_mean.set_data(mx.nd.array([1, -2]))
    norm.running_var.set_data(mx.nd.array([0.25, 1024]))
    trunk = nn.HybridSequential()
    trunk.add(nn.Dense(4), nn.HybridLambda(lambda F, x: x.reshape((0, 2, 2))), norm)
    return ActorCritic(num_outputs, lambda: trunk, shared_trunk=True)


@pytest.mark.parametrize(("axis", "scale"), [(1, True), (-1, False)])
def test_batch_norm_with_frozen_statistics_trains_as_in_gluon(cli, train, axis, scale):
    factory = partial(with_frozen_statistics, axis=axis, scale=scale)
    fast, eager = (train(str(eager), network_factory=factory, eager=eager, total_steps=32) for eager in (False, True))
    assert weights(fast) == pytest.approx(weights(eager), abs=1e-5)
    trained = RunFolder(fast).read_policy()["weights"]
    assert trained["network.trunk.2.running_var"].tolist() == [0.25, 1024]
    assert trained["network.trunk.2.beta"].all()
    if axis == 1:  # MXNet's exporter refuses a negative axis.
        assert cli("export", fast, "--output=policy.onnx").status == 0


class Swapped(Block):
    def __init__(self, num_outputs):
        super().__init__()
        self.logits = nn.Dense(num_outputs)

    def hybrid_forward(self, F, observations):
        logits, values = super().hybrid_forward(F, observations)
        return values, F.softmax(logits)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_values_and_then_probabilities_are_refused(train, env):
    with pytest.raises(ppo_mx.InputError, match="`logits, values` in that order, with no softmax"):
        train(env=env, network_factory=Swapped)


def test_a_factorys_own_seed_fixes_only_the_weights_that_it_draws(train):
    def factory():
        mx.random.seed(7)
        return initialized(mx.init.Xavier())  # The first layer has no shape yet.

    runs = [train(str(seed), network_factory=factory, seed=seed, learning_rate=0, total_steps=32) for seed in (1, 2)]
    first, other = (RunFolder(run).read_policy()["weights"] for run in runs)
    assert np.array_equal(first["network.logits.weight"], other["network.logits.weight"])
    assert not np.array_equal(first["network.first.weight"], other["network.first.weight"])


def test_one_trunk_cannot_be_two():
    trunk = nn.Dense(4)
    with pytest.raises(ppo_mx.InputError, match="a new block at each call"):
        ActorCritic(2, lambda: trunk, shared_trunk=False)


@pytest.mark.parametrize(
    ("eager", "grad_req", "message"),
    [(False, "write", "add_head"), (True, "write", "add_head"), (False, "null", "learner.forward")],
)
def test_a_layer_that_only_the_loss_calls_is_refused(train, eager, grad_req, message):
    block = Block()
    block.extra = nn.Dense(1)
    block.initialize()
    block.extra.collect_params().setattr("grad_req", grad_req)

    def loss(F, data, config):
        return {"loss": F.square(block.extra(data.outputs)).reshape((-1,))}

    with pytest.raises(ppo_mx.InputError, match=message):
        train(network_factory=lambda: block, loss_function=loss, eager=eager)


@pytest.mark.filterwarnings("ignore:Cannot decide type")
def test_an_imported_trunk_keeps_its_weights():
    layer = nn.Dense(4)
    layer.initialize()
    layer.hybridize()
    layer(mx.nd.ones((1, 3)))
    layer.export("layer")
    trunk = mx.gluon.SymbolBlock.imports("layer-symbol.json", ["data"], "layer-0000.params")
    agent = new_agent(tiny(network_factory=lambda: ActorCritic(2, lambda: trunk, shared_trunk=True)))
    assert layer.weight.data().asnumpy().tolist() in [array.tolist() for array in agent.model.state().values()]
    with pytest.raises(ppo_mx.InputError, match=r"has the shape \(4, 3\), but this run needs \(4, 5\)"):
        new_agent(agent.config, spaces.Box(0, 1, (5,)))
