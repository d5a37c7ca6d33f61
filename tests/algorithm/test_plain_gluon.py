"""An update in plain Gluon: minibatches, forward passes, blocks, gradients, and what is said of their misuse."""

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import ppo_mx
from helpers import FRAMES, assert_same_run, column, flatten, learner, new_agent, random_batch, tiny, toy, weights
from ppo_mx import InputError, RunError, ppo_loss, ppo_update
from ppo_mx.networks import autograd, nd, nn
from ppo_mx.run_folder.checkpoints import TRAINING
from ppo_mx.run_folder.folder import RunFolder
from two_workers import call_on_two_workers, calm_and_resumed

EVERYTHING = {"env": toy("Everything"), "action_masks": True, "memory": "gru", "memory_size": 4, "sequence_length": 4}
EVERYTHING |= {"drop_observations": ("more.1",)}


def plain_update(learner, batch):
    for minibatch in learner.minibatches(batch):
        with autograd.record():
            data = learner.forward(minibatch)
            loss = ppo_loss(nd, data, learner.config)["loss"].mean()
        loss.backward()
        learner.apply_gradients()


def logging_update(learner, batch):
    for minibatch in learner.minibatches(batch):
        with autograd.record():
            loss = learner.loss(learner.forward(minibatch))["loss"].mean()
        loss.backward()
        learner.apply_gradients(learner.gradients())


@pytest.fixture
def begin():
    """Returns a learner at the start of an iteration, and a batch."""
    learners = []

    def begin(observations=spaces.Box(-1, 1, (3,)), **settings):  # noqa: B008
        agent = new_agent(tiny(**{"hidden_sizes": (8,), "epsilon": 0} | settings), observations)
        learners.append(learner(agent))
        learners[-1].begin_iteration(0, np.random.default_rng(0))
        return learners[-1], random_batch(agent, 24)

    yield begin
    for one in reversed(learners):
        one._gluon.take_back()


def whole(learner, batch):
    return next(learner.minibatches(batch, minibatch_size=1000))


@pytest.mark.parametrize(
    "settings",
    [
        {"weight_decay": 0.1, "max_grad_norm": 0.01, "epsilon": 0.3},
        {"optimizer": "sgd", "layer_norm": True, "activation": "prelu"},
        {"optimizer": "rmsprop", "eager": True, "value_bins": 11, "scale_rewards": True},
        {"optimizer": "mxnet.optimizer:Adamax", "num_minibatches": 1},
        {"optimizer": "soap", "hidden_sizes": (2,), "learning_rate": 0.01},
        {"optimizer": "sgd", "observations": FRAMES, "normalize_pictures": True, "conv_filters": (16, 4, 4)},
    ],
    ids=lambda settings: str(list(settings.values())[:2]),
)
def test_the_plain_loop_is_the_default_update(begin, settings):
    default, batch = begin(**settings)
    first = flatten(default.weights())
    ppo_update(default, batch)
    plain, batch = begin(**settings)
    plain_update(plain, batch)
    expected = flatten(default.weights()) - first
    assert np.linalg.norm(flatten(plain.weights()) - first - expected) < 2e-3 * np.linalg.norm(expected)


def test_a_run_with_memory_masks_and_parts_is_the_default_one_and_logs_alike(train):
    settings = EVERYTHING | {"total_steps": 64, "log_interval": 1, "hidden_sizes": (8,)}
    default, plain = train("default", **settings), train("plain", update_function=logging_update, **settings)
    assert_allclose(weights(plain), weights(default), atol=2e-5)
    for name in ("loss", "entropy", "approx_kl", "grad_norm", "gradient_steps", "policy_kl"):
        assert column(plain, name) == pytest.approx(column(default, name), rel=1e-3, abs=1e-6)


def test_gradients_add_up_until_they_are_taken_even_across_a_fit(begin):
    learner, batch = begin(max_grad_norm=1e-3, weight_decay=0.5)
    minibatch = whole(learner, batch)
    for factor in (1, 2):
        with autograd.record():
            loss = factor * learner.forward(minibatch).values.mean()
        loss.backward()
        learner.fit(ppo_loss, batch, 0)
    gradients = learner.gradients()
    assert gradients.keys() == learner.weights().keys()
    assert gradients["network.value_head.bias"] == pytest.approx([3])
    assert not gradients["network.policy_head.weight"].any()
    with pytest.raises(InputError, match="no gradients to take"):
        learner.gradients()


def test_two_passes_over_images_keep_their_own_frames(begin):
    learner, batch = begin(FRAMES, conv_filters=(16, 4, 4))
    first, second = learner.minibatches(batch, 1, minibatch_size=12)
    with autograd.record():
        loss = learner.forward(first).values.sum() + learner.forward(second).values.sum()
    loss.backward()
    tiled = learner.gradients()
    observations = learner.normalize(batch.observations)
    with autograd.record():
        _, values = learner.network(observations)
    values.backward()
    assert_allclose(flatten(tiled), flatten(learner.gradients()), atol=1e-4)


@pytest.mark.parametrize("eager", [False, True])
def test_what_is_written_to_a_parameter_takes_effect_and_leaves_a_copy_alone(begin, eager):
    learner, batch = begin(eager=eager)
    target = learner.copy_network("target")
    head = learner.network.value_head
    head.weight.data()[:] = 0
    head.bias.set_data(nd.array([7]))
    minibatch = whole(learner, batch)
    assert_array_equal(learner.predict(batch.observations).values, 7)
    assert_array_equal(learner.forward(minibatch).values.asnumpy(), 7)
    assert_allclose(learner.forward(minibatch, target).values.asnumpy(), batch.old_values, atol=1e-6)
    learner.set_weights({"network.value_head.bias": [2]})
    assert head.bias.data().asscalar() == 2


def test_forward_gives_features_and_other_observations_their_gradient(begin):
    learner, batch = begin()
    minibatch = whole(learner, batch)
    observations = minibatch.observations * 2
    observations.attach_grad()
    with autograd.record():
        data = learner.forward(minibatch, observations=observations)
    data.entropy.backward()  # It is first read outside the block.
    assert observations.grad.asnumpy().any()
    assert_allclose(data.features.asnumpy(), learner.network.trunk(observations).asnumpy(), atol=1e-6)
    assert_allclose(data.value_features.asnumpy(), learner.network.value_trunk(observations).asnumpy(), atol=1e-6)

    seen = []
    with learner.network.trunk[0].register_forward_hook(lambda layer, inputs, output: seen.append(output.shape)):
        learner.forward(minibatch)
    assert seen == [(24, 8)]


def test_an_optimiser_steps_only_if_a_gradient_reached_it(begin):
    learner, batch = begin(optimizer="sgd", learning_rate=0.1, weight_decay=0.0, max_grad_norm=None)
    plain_update(learner, batch)  # The network now has momentum.
    head = learner.block("head", lambda: nn.Dense(1))
    before = flatten(learner.weights())
    with autograd.record():
        loss = head(nd.stop_gradient(learner.forward(whole(learner, batch)).features)).mean()
    loss.backward()
    learner.apply_gradients()
    assert_array_equal(flatten(learner.weights()), before)
    assert head.bias.data().asscalar() == pytest.approx(-0.1)


@pytest.mark.parametrize("settings", [{}, {"vector_env": "gymnasium", "env": "CartPole-v1"}, {"memory": "lstm"}])
def test_sequences_are_consecutive_and_know_what_followed(train, settings):
    def hook(rollout):
        rollout.true_observations = rollout.next_observations

    def update(learner, batch):
        assert_allclose(
            learner.predict(batch.observations, batch.get("states"), actions=batch.actions).log_probs,
            batch.old_log_probs,
            atol=1e-5,
        )
        steps = set()
        for minibatch in learner.minibatches(batch, 1, sequence_length=5):
            names = ("env_indices", "clock", "times", "ended")
            envs, clock, times, ended = (minibatch[name].asnumpy().reshape(-1, 5) for name in names)
            assert not np.diff(envs).any()
            assert_array_equal(np.diff(clock), 1)
            assert_array_equal(times[:, 1:], np.where(ended, 0, times + 1)[:, :-1])
            assert_array_equal(minibatch.next_observations.asnumpy(), minibatch.true_observations.asnumpy())
            assert_allclose(learner.forward(minibatch).values.asnumpy(), minibatch.old_values.asnumpy(), atol=1e-5)
            steps.update(zip(envs.ravel(), clock.ravel(), strict=True))
        return {"missing": len(batch.actions) - len(steps)}

    settings = {"env": toy("Counter"), "normalize_observations": True, "total_steps": 64, "log_interval": 1} | settings
    assert not any(column(train(rollout_hook=hook, update_function=update, **settings), "missing"))


def decoder():
    block = nn.HybridSequential()
    block.add(nn.Dense(4), nn.BatchNorm(), nn.Dropout(0.2), nn.Dense(1))
    block.hybridize()
    return block


def bonus_hook(rollout, learner):
    bonus = learner.block("decoder", decoder, "mxnet.optimizer:Adam")(learner.normalize(rollout.next_observations))
    rollout.rewards += bonus.asnumpy().reshape(rollout.rewards.shape)


def update_with_blocks(learner, batch):
    target = learner.copy_network("target")
    model = learner.block("decoder", decoder, "mxnet.optimizer:Adam")
    head = learner.block("head", lambda: nn.Dense(2), "soap")
    for minibatch in learner.minibatches(batch):
        with autograd.record():
            data = learner.forward(minibatch)
            loss = learner.loss(data)["loss"] + nd.square(data.values - learner.forward(minibatch, target).values)
            errors = model(minibatch.observations) + head(data.features) + nd.random.normal()
            loss = loss.mean() + errors.square().mean()
        loss.backward()
        learner.apply_gradients()
        for old, new in zip(target.collect_params().values(), learner.network.collect_params().values(), strict=True):
            old.set_data(0.9 * old.data() + 0.1 * new.data())
    learner.fit(ppo_loss, batch, 1)


def assert_blocks_resumed(calm, resumed):
    assert_same_run(calm, resumed)
    states = [RunFolder(run).checkpoints.read_first_whole([64], [TRAINING])[0] for run in (calm, resumed)]
    assert states[0]["blocks"].keys() == {"target", "decoder", "head"}
    assert states[0]["optimizers"]["block:head"]["count"] == 8
    for name, block in states[0]["blocks"].items():
        assert_array_equal(flatten(block), flatten(states[1]["blocks"][name]))


BLOCKS = {"env": toy("Target"), "hidden_sizes": (8,), "rollout_hook": bonus_hook, "update_function": update_with_blocks}


@pytest.mark.slow
def test_blocks_copies_and_noise_resume_bit_for_bit():
    assert_blocks_resumed(*calm_and_resumed(32, total_steps=64, **BLOCKS))


def backward(learner, batch):
    with autograd.record():
        loss = learner.forward(whole(learner, batch)).values.mean()
    loss.backward()


def with_own_layer(learner, batch):
    layer = nn.Dense(1)
    layer.initialize()
    with autograd.record():
        layer(learner.forward(whole(learner, batch)).features)


def with_changed_gradients(change):
    def update(learner, batch):
        backward(learner, batch)
        learner.apply_gradients(change(learner.gradients()))

    return update


def with_old_rows(learner, batch):
    whole(learner, batch | {"clock": batch.clock - 1}).next_observations  # noqa: B018


def with_raw_observations(learner, batch):
    minibatch = whole(learner, batch | {"next_obs": batch.observations})
    learner.forward(minibatch, observations=minibatch.next_obs)


def with_frozen_trunk(learner, batch):
    learner.network.trunk.collect_params().setattr("grad_req", "null")
    plain_update(learner, batch)


def with_block_in_fit(learner, batch):
    learner.fit(lambda F, data, config: {"loss": learner.block("decoder", decoder)(data.values)}, batch)


BIAS = "network.value_head.bias"
MISUSES = {
    "never applied the gradients of the network": backward,
    "no backward has reached": lambda learner, batch: learner.apply_gradients(),
    "its block is not registered": with_own_layer,
    "no trained weight named 'value_head.bias'": with_changed_gradients(lambda found: found | {BIAS[8:]: [1]}),
    r"bias must have the shape \(1,\), not \(2,\)": with_changed_gradients(lambda found: found | {BIAS: [1, 2]}),
    "The gradients lack network": with_changed_gradients(lambda found: {BIAS: found[BIAS]}),
    "gradient of the network is NaN": with_changed_gradients(lambda found: found | {BIAS: [np.nan]}),
    "grad_req of network.trunk.0.weight has changed": with_frozen_trunk,
    "cannot use the learner's blocks": with_block_in_fit,
    "its input_scale cannot be set": lambda learner, batch: setattr(learner.network, "input_scale", 2),
    "takes a minibatch from": lambda learner, batch: learner.forward(batch),
    "takes a function that builds": lambda learner, batch: learner.block("head", nn.Dense(1)),
    "cannot be named 'network'": lambda learner, batch: learner.block("network", decoder),
    "no sequence of 17 consecutive steps": lambda learner, batch: learner.minibatches(batch, sequence_length=17),
    "Only rows of this iteration's batch": with_old_rows,
    "given next_obs, which is not normalised": with_raw_observations,
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_named(train, message):
    with pytest.raises((InputError, RunError), match=message):
        train(env=toy("Counter"), hidden_sizes=(2,), normalize_observations=True, update_function=MISUSES[message])


def fill_buffer(rollout, state):
    state["buffer"] = {"observations": rollout.observations.reshape(-1, 1)[:24]}


def fit_buffer(learner, batch):
    buffer = learner.state["buffer"]
    learner.fit(lambda F, data, config: {"loss": data.values}, buffer, 1, minibatch_size=4)
    rows = sum(len(minibatch.observations) for minibatch in learner.minibatches(buffer, 1))
    return {"rows": learner.average(rows) * learner.workers}


def one_stops_early(learner, batch):
    for _ in learner.minibatches(batch):
        if learner.rank == 1:
            break


def one_steps_more(learner, batch):
    minibatch = whole(learner, batch)
    for _ in range(1 + learner.rank):
        with autograd.record():
            loss = learner.forward(minibatch).values.mean()
        loss.backward()
        learner.apply_gradients()


def one_leaves_a_gradient(learner, batch):
    minibatch = whole(learner, batch)
    with autograd.record():
        loss = learner.forward(minibatch).values.mean()
    if learner.rank == 1:
        loss.backward()


def on_two_workers():
    def train(name, **settings):
        return ppo_mx.train(tiny(**{"env": toy("Counter"), "workers": 2} | settings), name, quiet=True)

    # The workers' shares are unequal, and with minibatches of one sample a worker often has none.
    for number, settings in enumerate([EVERYTHING, {"minibatch_size": 1, "horizon": 2, "total_steps": 12}]):
        settings = {"num_envs": 3, "total_steps": 48, "hidden_sizes": (8,)} | settings
        train(f"default{number}", **settings)
        train(f"plain{number}", update_function=plain_update, **settings)
    train("calm", total_steps=64, **BLOCKS)
    ppo_mx.resume(train("resumed", total_steps=32, **BLOCKS), total_steps=64)
    train("buffer", rollout_hook=fill_buffer, update_function=fit_buffer, total_steps=32)
    for update, message in (
        (one_stops_early, "the next of learner.minibatches and the function's end"),
        (one_steps_more, "the function's end and learner.apply_gradients"),
        (one_leaves_a_gradient, "On worker 1: The update called backward"),
    ):
        with pytest.raises(InputError, match=message):
            train(update.__name__, update_function=update)


@pytest.mark.slow
def test_two_workers(tmp_path):
    call_on_two_workers(on_two_workers)
    for number in range(2):
        assert_allclose(weights(tmp_path / f"plain{number}"), weights(tmp_path / f"default{number}"), atol=2e-5)
    assert_blocks_resumed(tmp_path / "calm", tmp_path / "resumed")
    assert column(tmp_path / "buffer", "gradient_steps") == [6]
    assert column(tmp_path / "buffer", "rows") == [24]
