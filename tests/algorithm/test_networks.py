import numpy as np
import pytest
from gymnasium import spaces

from helpers import FRAMES, TWO_ACTIONS, VECTORS, new_agent, tiny
from ppo_mx import Config, InputError, load
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.architecture import recorded_features
from ppo_mx.envs.spaces import Spaces
from ppo_mx.networks import ActorCritic, ConvActorCritic
from ppo_mx.runtime.engine import mx

nn = mx.gluon.nn


def kernel_shapes(observations, **settings):
    state = new_agent(tiny(**settings), observations).model.state()
    return [array.shape for name, array in state.items() if name.endswith("weight")]


def test_the_space_picks_the_network():
    assert kernel_shapes(VECTORS) == [(64, 3), (64, 64), (2, 64), (64, 3), (64, 64), (1, 64)]
    stacks = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    assert kernel_shapes(stacks) == [(32, 4, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3), (512, 3136), (2, 512), (1, 512)]


def test_residual_blocks_follow_the_convolutions():
    shapes = kernel_shapes(FRAMES, conv_filters=(8, 8, 16), residual_blocks=2)
    assert shapes[2:-2] == [(16, 8, 3, 3), *[(16, 16, 3, 3)] * 4, (512, 16 * 2 * 2)]


def test_a_residual_block_adds_to_its_input():
    block = ConvActorCritic(2, filters=(1,), kernels=(1,), strides=(1,), hidden_sizes=(), residual_blocks=1)
    block.initialize()
    block.trunk(images := mx.nd.array([[[[1, 2]]]]))
    for parameter in block.trunk.collect_params(".*weight").values():
        parameter.set_data(mx.nd.ones(parameter.shape))
    assert block.trunk(images).asnumpy().ravel().tolist() == [1 + 6, 2 + 6]  # (1, 2), then (3, 3), then (6, 6)


def test_settings_override_it():
    assert kernel_shapes(FRAMES, network="mlp", hidden_sizes=8, shared_trunk=True) == [(8, 7744), (2, 8), (1, 8)]


@pytest.mark.parametrize(("layer", "gain"), [("trunk.1", 2**0.5), ("policy_head", 0.01), ("value_head", 1)])
def test_orthogonal_gains(layer, gain):
    weight = new_agent(tiny()).model.state()[f"network.{layer}.weight"]
    assert weight @ weight.T / gain**2 == pytest.approx(np.eye(len(weight)), abs=1e-4)


def test_a_hybridized_block_scales_bytes_itself():
    block, frames = ConvActorCritic(4), np.full((2, *FRAMES.shape), 51, np.uint8)
    block.initialize(mx.init.Xavier())
    block.hybridize()
    outputs, values = block(mx.nd.array(frames, dtype="uint8"))
    assert (outputs.shape, values.shape) == ((2, 4), (2,))
    expected = block.value_head(block.trunk(mx.nd.full(frames.shape, 0.2)))
    assert values.asnumpy() == pytest.approx(expected.asnumpy().ravel(), rel=1e-4)


def test_centering_removes_each_images_own_background():
    signs = np.sign(np.arange(44) - 21.5) * np.ones((2, *FRAMES.shape))
    frames = np.array([60, 200]).reshape(2, 1, 1, 1) + 51 * signs
    block = ConvActorCritic(2, center=True)
    block.initialize(mx.init.Xavier())
    _, values = block(mx.nd.array(frames, dtype="uint8"))
    expected = block.value_head(block.trunk(mx.nd.array(1.6 * signs)))  # 8 * 51 / 255
    assert values.asnumpy() == pytest.approx(expected.asnumpy().ravel(), rel=1e-3)
    dark, bright = new_agent(tiny(center_pictures=True), FRAMES).values({"observations": frames.astype(np.uint8)}, None)
    assert dark == pytest.approx(bright, rel=1e-3)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: "a block", "HybridBlock"),
        (lambda width: None, "may take these arguments by name"),
        (nn.Sequential, "rename forward"),
        (nn.Dense(2), "lambda: block"),
        (lambda: nn.Dense(2).load_parameters("w.params"), "w.params"),
        (lambda: nn.Dense(2), "must return outputs and values"),
        (lambda: ActorCritic(5, lambda: nn.Dense(4), shared_trunk=True), r"shape \(B, 2\)"),
        (lambda: ActorCritic(2, lambda: nn.Conv2D(4, 3), shared_trunk=True), "cannot take observations"),
        (lambda: ActorCritic(2, nn.BatchNorm, shared_trunk=True), "BatchNorm"),
    ],
)
def test_a_block_that_breaks_the_contract_is_refused(train, factory, message):
    with pytest.raises(InputError, match=message):
        train(network_factory=factory)


def with_heads(default_network):
    return default_network.add_head("reward", nn.Dense(3)).add_head("cost", nn.Dense(1), from_value=True)


@pytest.mark.parametrize(
    ("observations", "settings"),
    [
        (FRAMES, {"conv_filters": (4, 4, 4), "residual_blocks": 2, "value_bins": 21, "scale_rewards": True}),
        (spaces.Box(0, 255, (3, 7, 7), np.uint8), {}),
        (VECTORS, {"memory": "gru", "memory_size": 4}),
    ],
)
def test_added_heads_leave_the_settings_network_as_it_is(observations, settings):
    plain = new_agent(tiny(hidden_sizes=8, **settings), observations)
    headed = new_agent(tiny(hidden_sizes=8, network_factory=with_heads, **settings), observations)
    assert headed.state().keys() == plain.state().keys()
    weights = headed.model.state()
    for name, array in plain.model.state().items():
        np.testing.assert_array_equal(weights.pop(name), array)
    assert {name.split(".")[1] for name in weights} == {"reward", "cost"}


def test_a_head_reads_the_features_that_it_asks_for(train):
    run = train(network_factory=with_heads, hidden_sizes=5, value_hidden_sizes=7, total_steps=32)
    prediction = load(run).predict(np.zeros((6, 4)), from_rollout=False)
    assert (prediction.reward.shape, prediction.cost.shape) == ((6, 3), (6, 1))
    block = with_heads(ActorCritic(2, lambda: nn.Dense(5), make_value_trunk=lambda: nn.Dense(7), shared_trunk=False))
    block.initialize()
    with recorded_features(block) as found:
        _, _, extras = block(mx.nd.ones((6, 4)))
    assert (found["features"].shape, found["value_features"].shape) == ((6, 5), (6, 7))
    assert extras["reward"].asnumpy() == pytest.approx(block.reward(found["features"]).asnumpy())
    assert extras["cost"].asnumpy() == pytest.approx(block.cost(found["value_features"]).asnumpy())


@pytest.mark.parametrize("size", [(64, 64), (96, 96), (45, 54)])
@pytest.mark.parametrize("in_dict", [False, True])
def test_the_default_network_sees_every_corner(size, in_dict):
    space = spaces.Box(0, 255, (1, *size), np.uint8)
    config = tiny(conv_filters=(2, 2, 2), hidden_sizes=2, activation="tanh")
    agent = new_agent(config, spaces.Dict(image=space) if in_dict else space)
    images = np.zeros((5, 1, *size), np.uint8)
    images[[1, 2, 3, 4], 0, [0, 0, -1, -1], [0, -1, 0, -1]] = 255
    values = agent.predict({"image": images} if in_dict else images).values
    assert values[0] == 0
    assert values[1:].all()


@pytest.mark.parametrize(
    ("size", "settings"),
    [(84, {}), (60, {}), (68, {"conv_filters": (32, 32), "conv_kernels": (8, 4), "conv_strides": (4, 2)})],
)
def test_the_presets_sizes_are_not_padded(size, settings):
    config = Config(**settings)
    space = spaces.Box(0, 255, (4, size, size), np.uint8)
    graphs = [Agent(config, Spaces(space, TWO_ACTIONS, config), pads_images=pads).model.graph() for pads in (0, 1)]
    assert graphs[0] == graphs[1]
