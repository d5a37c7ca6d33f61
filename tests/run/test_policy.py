"""A trained policy gives the right numbers however it is called, and goes back to Gluon."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium import spaces

import ppo_mx
from helpers import VECTORS, new_agent, tiny
from ppo_mx.networks import MlpActorCritic, nd, nn

POINTS = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
REALS = spaces.Box(-1, 1, (2,), np.float32)


def new_policy(observations=VECTORS, actions=REALS, **settings):
    return ppo_mx.Policy(new_agent(tiny(**settings), observations, actions), 0, seed=0)


@pytest.mark.parametrize("size", [8, 44])
def test_bytes_are_read_as_the_spaces_floats(size):
    policy = new_policy(spaces.Box(0, 1, (1, size, size), np.float32), network="conv", hidden_sizes=4)
    images = np.random.default_rng(0).integers(2, size=(3, 1, size, size), dtype=np.uint8)
    from_bytes, from_floats = (policy.predict(batch).values for batch in (images, images.astype(np.float32)))
    assert from_bytes.tolist() == from_floats.tolist() == policy.value(images).tolist()


@pytest.mark.parametrize(
    ("space", "batch"),
    [(spaces.Discrete(500), np.arange(500)), (spaces.Box(0, 255, (9, 9), np.uint8), np.ones((1, 9, 9), np.uint8))],
)
def test_a_batch_may_have_the_shape_of_one_encoded_observation(space, batch):
    policy = new_policy(space, hidden_sizes=4)
    assert policy.predict(batch).values.tolist() == policy.value(batch).tolist()


@pytest.mark.parametrize("method", ["act", "value", "predict"])
@pytest.mark.parametrize(("batch", "message"), [(np.full((2, 3), np.nan), "NaN"), (np.zeros((0, 3)), "empty")])
def test_every_method_refuses_the_same_input(method, batch, message):
    with pytest.raises(ppo_mx.InputError, match=message):
        getattr(new_policy(), method)(batch)


@pytest.mark.parametrize("method", ["act_with_memory", "value", "predict"])
def test_a_state_must_be_finite(method):
    policy = new_policy(memory="gru", memory_size=2)
    with pytest.raises(ppo_mx.InputError, match="state is NaN"):
        getattr(policy, method)(np.zeros((1, 3)), np.full((1, 4), np.nan))


def test_threads_may_share_policies():
    policies = [new_policy(), new_policy(hidden_sizes=5)]
    batches = np.random.default_rng(0).normal(size=(600, 2, 3))

    def value(index):
        return policies[index % 2].value(batches[index]).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(value, range(600))) == list(map(value, range(600)))


def test_gsde_holds_its_noise_as_in_training():
    policy = new_policy(gsde_interval=3, initial_log_std=-2)
    actions = [policy.act(np.ones((1, 3)))[0, 0] for _ in range(6)]
    assert actions == [actions[0]] * 3 + [actions[3]] * 3
    assert actions[0] != actions[3]


@pytest.mark.slow
def test_a_deep_copy_keeps_its_weights_and_its_generator(train):
    copies, values = [], []

    def keep(iteration):
        values.append(iteration.policy.value(POINTS).tolist())
        copies.append(copy.deepcopy(iteration.policy))

    policy = ppo_mx.load(train(callbacks=[keep], total_steps=64, normalize_observations=True, scale_rewards=True))
    assert [each.value(POINTS).tolist() for each in copies] == values
    assert values[0] != values[1]
    assert copies[0].to_gluon().value_head.bias.data() != copies[1].to_gluon().value_head.bias.data()
    batch = np.zeros((50, 4))
    policy.act(batch)
    assert copy.deepcopy(policy).act(batch).tolist() == policy.act(batch).tolist()


def narrow(num_outputs):
    return MlpActorCritic(num_outputs, hidden_sizes=(5,))


@pytest.mark.parametrize(
    ("space", "settings"),
    [
        (VECTORS, {"normalize_observations": True, "network_factory": narrow}),
        (spaces.Dict(a=spaces.Box(0, 255, (2, 5, 5), np.uint8), b=spaces.Discrete(3)), {"hidden_sizes": 4}),
    ],
)
def test_the_gluon_block_gives_the_policys_outputs(train_on, space, settings):
    policy = ppo_mx.load(train_on(space, **settings))
    observations = [space.sample() for _ in range(3)]
    block = policy.to_gluon()
    outputs, values = block(policy.block_inputs(observations))
    assert outputs.asnumpy() == pytest.approx(policy.predict(observations).outputs, abs=1e-6)
    assert values.asnumpy() == pytest.approx(policy.value(observations), abs=1e-5)


def test_weights_go_into_the_users_block_and_into_a_params_file(train, capsys):
    policy = ppo_mx.load(train(network_factory=narrow, total_steps=32, value_bins=21, scale_rewards=True))
    own = policy.to_gluon(narrow(2))
    assert own(nd.array(POINTS))[0].asnumpy() == pytest.approx(policy.predict(POINTS).outputs, abs=1e-6)
    own.save_parameters("own.params")
    assert nd.load("own.params")["value_head.weight"].shape == (21, 5)
    policy.to_gluon().summary(nd.array(POINTS))
    assert f"Total params: {2 * 25 + 12 + 126}" in capsys.readouterr().out

    larger = narrow(2).add_head("extra", nn.Dense(1))
    misfits = {"in the block": narrow(3), "block lacks": nn.Dense(2), "allow_missing": larger}
    for message, block in misfits.items():
        with pytest.raises(ppo_mx.InputError, match=message):
            policy.to_gluon(block)
        assert all(parameter._data is None for parameter in block.collect_params().values())
    assert policy.to_gluon(larger, allow_missing=True).policy_head.bias.data().asnumpy().any()
