import numpy as np
import pytest

import ppo_mx
from helpers import assert_same_run, flatten, learner, new_agent, random_batch, stop_at, tiny
from ppo_mx.networks import MlpActorCritic
from ppo_mx.runtime import soap
from ppo_mx.runtime.engine import mx
from ppo_mx.runtime.optimizers import ShardedOptimizer
from two_workers import calm_and_resumed


def with_multipliers(num_outputs):
    block = MlpActorCritic(num_outputs, hidden_sizes=[5])
    block.trunk.collect_params().setattr("lr_mult", 0)
    block.value_head.collect_params().setattr("lr_mult", 2)
    block.policy_head.collect_params().setattr("wd_mult", 0)
    return block


def after_steps(steps=3, **settings):
    """The change of each weight, under random gradients."""
    model, rng = new_agent(tiny(network_factory=with_multipliers, weight_decay=0.1)).model, np.random.default_rng(0)
    optimizer, start = ShardedOptimizer(model, tiny(weight_decay=0.1, **settings)), model.state()
    for _ in range(steps):
        optimizer.gradients.restore({name: rng.normal(size=array.shape) for name, array in start.items()})
        optimizer.step(0.1, optimizer.reduce_gradient() ** 0.5)
    return {name: array - start[name] for name, array in model.state().items()}


@pytest.mark.parametrize(
    ("settings", "gluons"),
    [
        ({"optimizer": "adam", "adam_beta1": 0.5, "adam_beta2": 0.9}, "Adam(beta1=0.5, beta2=0.9, epsilon=1e-5)"),
        ({"optimizer": "rmsprop", "rmsprop_decay": 0.9}, "RMSProp(gamma1=0.9, epsilon=1e-5)"),
        ({"optimizer": "sgd", "sgd_momentum": 0.8}, "SGD(momentum=0.8)"),
    ],
)
def test_fused_rules_match_gluons_optimisers(settings, gluons):
    ours, theirs = after_steps(**settings), after_steps(optimizer=f"mxnet.optimizer:{gluons}")
    assert flatten(ours) == pytest.approx(flatten(theirs), abs=1e-6)
    assert not ours["network.trunk.0.weight"].any()
    assert ours["network.value_trunk.0.weight"].all()


@pytest.mark.parametrize(("max_grad_norm", "gradient"), [(0.5, [0.3, 0.4]), (None, [3, 4])])
def test_clipping_is_global_and_decay_joins_the_gradient(max_grad_norm, gradient):
    config = tiny(optimizer="sgd", weight_decay=0.5, max_grad_norm=max_grad_norm)
    model = new_agent(config).model
    model.restore({name: np.full_like(array, 2) for name, array in model.state().items()})
    optimizer, names = ShardedOptimizer(model, config), ["network.policy_head.bias", "network.value_head.bias"]
    for name, size in zip(names, (3, 4), strict=True):
        optimizer.gradients.parts[name].host[0] = size
    optimizer.step(0.1, optimizer.reduce_gradient() ** 0.5)
    assert [model.state()[name][0] for name in names] == pytest.approx(2 - 0.1 * (np.array(gradient) + 1))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["rmsprop", "soap", "mxnet.optimizer:Nadam", "mxnet.optimizer:AdaDelta"])
def test_its_state_resumes_exactly(train, optimizer):
    settings = {"optimizer": optimizer, "epochs": 4}
    assert_same_run(train("calm", **settings), ppo_mx.resume(train(callbacks=stop_at(64), **settings)))


def test_a_second_schedule_is_refused(train):
    with pytest.raises(ppo_mx.InputError, match="lr_scheduler"):
        train(optimizer=lambda: mx.optimizer.SGD(lr_scheduler=mx.lr_scheduler.FactorScheduler(10)))


def test_soap_learns_its_bases_first_and_then_steps_with_singular_values_of_one():
    config = tiny(optimizer="soap", hidden_sizes=3, max_grad_norm=None, adam_epsilon=1e-3)
    model, name = new_agent(config).model, "network.trunk.0.weight"
    optimizer, before = ShardedOptimizer(model, config), model.state()[name]
    left, right = (np.linalg.qr(matrix)[0] for matrix in np.random.default_rng(0).normal(size=(2, 3, 3)))
    optimizer.gradients.parts[name].host[:] = left @ np.diag([30, 20, 10]) @ right
    optimizer.step(1, optimizer.reduce_gradient() ** 0.5)
    assert np.array_equal(before, model.state()[name])
    optimizer.step(soap.WARM_UP_STEPS / 2, optimizer.reduce_gradient() ** 0.5)
    assert before - model.state()[name] == pytest.approx(left @ right, abs=0.01)


def test_soaps_decay_is_decoupled():
    config = tiny(optimizer="soap", weight_decay=0.5)
    model = new_agent(config).model
    optimizer, before = ShardedOptimizer(model, config), flatten(model.state())
    for _ in range(2):
        optimizer.step(0.1 * soap.WARM_UP_STEPS / 2, optimizer.reduce_gradient() ** 0.5)
    assert flatten(model.state()) == pytest.approx(0.95 * before)


class Remembering(mx.optimizer.SGD):
    def __init__(self):
        super().__init__()
        self.gain, self.sizes = np.float32(1), {}

    def update(self, index, weight, grad, state):
        self.gain *= np.float32(0.99)
        self.sizes[index] = 0.5 * self.sizes.get(index, 1.0) + float(grad.norm().asscalar())
        weight -= float(self.gain) * self.lr * grad / self.sizes[index]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_all_that_an_optimiser_remembers_is_saved(workers):
    assert_same_run(*calm_and_resumed(64, optimizer=Remembering, workers=workers))


def test_an_optimiser_that_cannot_be_saved_is_refused(train):
    class Drawing(mx.optimizer.SGD):
        def __init__(self):
            super().__init__()
            self.rng = np.random.default_rng(0)

    with pytest.raises(ppo_mx.InputError, match="cannot hold the Generator at the optimiser/rng"):
        train(optimizer=Drawing)


@pytest.mark.parametrize("optimizer", ["adam", "soap", "mxnet.optimizer:Adam"])
def test_cleared_entries_lose_their_momentum(optimizer):
    config = tiny(optimizer=optimizer)
    model, name = new_agent(config).model, "network.policy_head.bias"
    sharded = ShardedOptimizer(model, config)
    for gradient in (1, 1, 0):
        sharded.gradients.parts[name].host[:], before = gradient, model.state()[name]
        sharded.clear({name: np.array([not gradient, False])})
        sharded.step(0.1, sharded.reduce_gradient() ** 0.5)
    assert (model.state()[name] != before).tolist() == [False, True]


def test_soap_keeps_multipliers_and_splits_long_axes():
    assert not after_steps(optimizer="soap")["network.trunk.0.weight"].any()
    assert [soap.factored(shape) for shape in [(32, 4, 8, 8), (256, 1600), (9,)]] == [(32, 256), (256, 64, 25), (9, 1)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"learning_rate": 1e-3}, "its own learning_rate of 0.001"),  # That equals Adam's default.
        ({"rescale_grad": 1 / 64}, "has a rescale_grad"),
        ({"param_idx2name": {0: "bias"}}, "its own lr_mult or wd_mult"),
    ],
)
def test_a_gluon_optimisers_own_rate_and_scale_are_refused(arguments, message):
    with pytest.raises(ppo_mx.InputError, match=message):
        after_steps(optimizer=lambda: mx.optimizer.Adam(**arguments))


def test_a_gluon_optimiser_may_be_given_the_runs_rate():
    given = after_steps(optimizer=lambda config: mx.optimizer.SGD(learning_rate=config.learning_rate))
    np.testing.assert_array_equal(flatten(given), flatten(after_steps(optimizer="mxnet.optimizer:SGD")))


@pytest.mark.parametrize(
    ("runs", "other", "factor"),
    [("soap", "sgd", 1), ("soap", "mxnet.optimizer:SGD", 1), ("adam", "soap", 1), ("adam", "sgd", 0.95)],
)
def test_a_weight_decay_reaches_only_optimisers_of_its_kind(runs, other, factor):
    agent = new_agent(tiny(optimizer=runs, weight_decay=0.5, hidden_sizes=(2,), sgd_momentum=0))
    trainer, start = learner(agent), flatten(agent.model.state())
    trainer.begin_iteration(0, np.random.default_rng(0))
    batch = random_batch(agent, 4)
    trainer.fit(lambda F, data, config: {"loss": 0 * data.values}, batch, 2, learning_rate=0.1, optimizer=other)
    np.testing.assert_allclose(flatten(agent.model.state()), factor**2 * start, rtol=1e-6)
