"""Parts are matched by name, and an evaluation plays what a user would get."""

import json
import os

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import ppo_mx
from helpers import assert_same_run, stop_at
from toy_envs import Toy

ONE = spaces.Box(0, 1, (1,), np.float32)


class Shuffled(Toy):
    """It pays for repeating the cue with the hand. In any process but the first, it declares its parts backwards."""

    def __init__(self, cue="cue", reach=1):
        order = 1 if os.environ["FIRST_PROCESS"] == str(os.getpid()) else -1
        self.name, self.order = cue, order
        self.observation_space = spaces.Dict([(cue, ONE), ("noise", ONE)][::order])
        hands = [("hand", spaces.Discrete(2)), ("foot", spaces.Discrete(3)), ("arm", spaces.Box(-reach, reach))]
        self.action_space = spaces.Dict(hands[::order])

    def observe(self):
        return {self.name: np.float32([self.cue]), "noise": np.float32([self.np_random.integers(2)])}

    def action_masks(self):
        return np.concatenate([[1, 1], [0, 0, 1]][:: self.order])

    def pay(self, action):
        assert action["foot"] == 2
        return float(action["hand"] == self.cue)


@pytest.fixture
def learn(train, monkeypatch):
    monkeypatch.setenv("FIRST_PROCESS", str(os.getpid()))
    settings = {"env_factory": Shuffled, "action_masks": True, "learning_rate": 0.02, "total_steps": 640}
    return lambda name="run", **changes: train(name, **settings | changes)


@pytest.mark.slow
def test_the_order_of_a_dicts_keys_changes_nothing(cli, learn, monkeypatch):
    calm, halfway = learn("calm"), learn(callbacks=stop_at(320))
    assert_same_run(calm, learn("with a worker", env_workers=1))
    monkeypatch.setenv("FIRST_PROCESS", "")
    assert ppo_mx.evaluate(calm, episodes=40)["mean_return"] == 1
    assert_same_run(calm, ppo_mx.resume(halfway))
    student = learn("student", init_from=calm, learning_rate=0, total_steps=32)
    assert ppo_mx.evaluate(student, episodes=40)["mean_return"] == 1

    assert cli("export", calm, "--output=policy.onnx").status == 0
    feeds = {"observations.cue": [[0], [1]], "observations.noise": [[1], [0]]}
    feeds |= {"action_masks.hand": [[True] * 2] * 2, "action_masks.foot": [[True, False, False]] * 2}
    chosen = onnxruntime.InferenceSession("policy.onnx").run(["actions.hand", "actions.foot"], feeds)
    assert np.array(chosen).tolist() == [[0, 1], [0, 0]]


@pytest.mark.parametrize("keywords", [{"cue": "hint"}, {"reach": 4}], ids=str)
def test_other_names_or_bounds_are_refused(learn, keywords):
    source = learn("source", total_steps=32)
    with pytest.raises(ppo_mx.InputError, match="must agree"):
        learn(init_from=source, env_kwargs=keywords)
    with pytest.raises(ppo_mx.InputError, match="but the run had"):
        ppo_mx.evaluate(source, env_kwargs=keywords)


class Floats(Toy):
    def __init__(self, dtype, bound=0.4):
        self.observation_space = spaces.Box(-np.finfo(dtype).max, np.finfo(dtype).max, (1,), dtype)
        self.action_space = spaces.Box(-bound, bound, (1,), dtype)

    def observe(self):
        return np.ones(1, self.observation_space.dtype)

    def pay(self, action):
        return float(action in self.action_space and action.dtype == self.action_space.dtype)


@pytest.mark.parametrize(("trained", "now"), [("float64", "float32"), ("float32", "float64")])
def test_floats_may_differ_in_width_and_by_rounding(train, trained, now):
    source = train("source", env_factory=Floats, env_kwargs={"dtype": trained, "bound": 0.4000001}, total_steps=32)
    assert ppo_mx.evaluate(source, env_kwargs={"dtype": now}, eval_deterministic=False)["mean_return"] == 1
    student = train(env_factory=Floats, env_kwargs={"dtype": now}, init_from=source, total_steps=32)
    assert ppo_mx.evaluate(student)["mean_return"] == 1


@pytest.mark.parametrize(("dtype", "limit"), [("float64",) * 2, ("float32",) * 2, ("float64", "float32")])
def test_action_bounds_at_the_float_limit_are_refused(train, dtype, limit):
    with pytest.raises(ppo_mx.InputError, match="stands for infinity"):
        train(env_factory=Floats, env_kwargs={"dtype": dtype, "bound": float(np.finfo(limit).max)})


class Bounded(Toy):
    def __init__(self, high):
        self.observation_space = spaces.Box(0, high, (1,), np.float32)


def test_only_observations_with_no_upper_bound_fit_other_bounds(train):
    run = train(env_factory=Bounded, env_kwargs={"high": 1}, total_steps=1)
    assert ppo_mx.evaluate(run, env_kwargs={"high": float(np.finfo(np.float32).max)})["mean_return"] == 1
    with pytest.raises(ppo_mx.InputError, match="but the run had"):
        ppo_mx.evaluate(run, env_kwargs={"high": 255})


class Days(Toy):
    """Day d pays d, less the fee. A seed goes back to the first day, and there is no eleventh."""

    def __init__(self, split="train", fee=0):
        self.split, self.fee = split, fee

    def reset(self, *, seed=None, options=None):
        self.days = iter(range(10)) if seed is not None else self.days
        self.day = next(self.days)
        return super().reset(seed=seed)

    def pay(self, action):
        return self.day - self.fee + 100 * (self.split == "test")


def vector_of_days(num_envs):
    return gym.vector.SyncVectorEnv([Days] * num_envs)


def test_an_evaluation_plays_the_episodes_of_one_env(train):
    assert ppo_mx.evaluate(train(env_factory=Days), episodes=10)["returns"] == list(range(10))
    run = train("vector", env_factory=vector_of_days, horizon=4, total_steps=1)
    assert ppo_mx.evaluate(run, episodes=10)["returns"] == list(range(10)) * 2


def test_a_keyword_is_added_to_the_others(cli, train):
    run = train(env_factory=Days, env_kwargs={"split": "train", "fee": 2})
    assert json.loads(cli("evaluate", run, "--set", "env_kwargs=split=test", "--json").out)["mean_return"] == 102.5
    assert ppo_mx.evaluate(run, env_kwargs="none")["mean_return"] == 4.5
    cli("train", run, "--env-kwargs=split=test", "--run-dir=again")
    assert ppo_mx.load("again").config.env_kwargs == {"split": "test", "fee": 2}
