import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import ppo_mx
from helpers import FRAMES, VECTORS, new_agent, tiny


@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3], start=[5, -1])),
        (spaces.MultiBinary((2, 2)), spaces.MultiBinary((2, 3))),
        (spaces.Tuple([spaces.Discrete(2), VECTORS]), spaces.MultiDiscrete([[2, 3], [4, 5]])),
        (spaces.Dict(b=VECTORS, a=spaces.Tuple([spaces.MultiDiscrete([2, 2])])), spaces.Box(-1, 3, (2, 2))),
        (spaces.Box(-np.inf, np.inf, (2, 3), np.float64), spaces.Box(0, 1, (), np.float64)),
        (spaces.Box(0, 9, (), np.int64), spaces.Discrete(1)),
        (spaces.Box(0, 255, (40, 40), np.uint8), spaces.Discrete(2)),
        (spaces.Box(0, 255, (40, 50, 3), np.uint8), spaces.Box(-1, 1, (1,))),
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), spaces.Box(-2, 3, (2,), np.int64)),
        (spaces.Dict(a=spaces.Tuple([FRAMES, VECTORS])), spaces.Dict(b=VECTORS, a=spaces.Tuple([spaces.Discrete(2)]))),
    ],
    ids=str,
)
def test_it_trains_loads_and_acts(train_on, observations, actions):
    policy = ppo_mx.load(train_on(observations, actions))
    assert (policy.observation_space, policy.action_space) == (observations, actions)
    for batch in ([observations.sample() for _ in range(3)], batch_space(observations, 3).sample()):
        assert [
            actions.contains(action if actions.shape is None else np.asarray(action)) for action in policy.act(batch)
        ] == [True] * 3
        assert policy.value(batch).shape == (3,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"actions": spaces.Box(-np.inf, np.inf, (1,))}, r"action space Box\(-inf"),
        ({"actions": spaces.Dict(a=spaces.Text(2))}, "action space Text.* of the part 'a'"),
        ({"actions": spaces.Box(-1, 1, (1,)), "epsilon": 0.1}, "epsilon is for discrete actions"),
        ({"observations": spaces.Text(5)}, "observation space Text"),
        ({"observations": spaces.Dict(view=FRAMES, mission=spaces.Text(5))}, "--drop-observations mission"),
        (
            {"observations": spaces.Box(0, 255, (3, 20, 20), np.uint8), "conv_filters": (8, 8, 8)},
            "20x20 are too.*36x36",
        ),
        ({"observations": FRAMES, "baseline": "fitted"}, "does not support images"),
        ({"network": "conv"}, "conv needs images"),
    ],
)
def test_it_is_refused_before_the_folder_is_made(train_on, tmp_path, arguments, message):
    with pytest.raises(ppo_mx.InputError, match=message):
        train_on(**arguments)
    assert not (tmp_path / "run").exists()


def test_channels_first_or_last_give_the_same_value():
    image = np.random.default_rng(0).integers(256, size=(1, 84, 84, 3), dtype=np.uint8)
    values = [
        ppo_mx.Policy(new_agent(tiny(), spaces.Box(0, 255, batch.shape[1:], np.uint8)), 0).value(batch)
        for batch in (image, image.transpose(0, 3, 1, 2))
    ]
    assert values[0] == values[1] != 0


@pytest.mark.parametrize(("bounding", "expected"), [("clip", [2, 4, 5, 6]), ("tanh", [2, 4, 4.924234, 6])])
def test_samples_map_to_the_bounds(bounding, expected):
    agent = new_agent(tiny(action_bounding=bounding), actions=spaces.Box(2, 6, (1,)))
    squashed = agent.distribution.continuous.squash(np, np.array([[-50], [0], [0.5], [50]]))
    assert agent.spaces.actions.decode(squashed).ravel() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("observations", "message"), [(np.zeros(3), "batch"), (np.zeros((0, 3)), "empty"), ([[np.nan] * 3], "NaN")]
)
def test_a_policy_refuses_bad_observations(observations, message):
    with pytest.raises(ppo_mx.InputError, match=message):
        ppo_mx.Policy(new_agent(tiny()), 0).act(observations)
