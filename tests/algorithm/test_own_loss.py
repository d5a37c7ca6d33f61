"""A user's loss, extra outputs and rollout hook."""

import functools
import traceback
from dataclasses import dataclass

import numpy as np
import pytest

import ppo_mx
from helpers import TINY, assert_same_run, column, stop_at, toy, weights
from ppo_mx import InputError, Schedule, ppo_loss
from ppo_mx.networks import MlpActorCritic
from ppo_mx.runtime.engine import mx


def adding(term):
    return lambda F, data, config: ppo_loss(F, data, config) | {"mine": term(F, data)}


def test_the_default_loss_is_ppo_loss(train):
    assert_same_run(train("named", loss_function="ppo_mx:ppo_loss"), train())


@pytest.mark.slow
@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(
    ("term", "mean"),
    [
        (lambda F, data: data.rewards, 1),
        (lambda F, data: data.observations.reshape((-1,)), 1.5),
        (lambda F, data: data["clip_range"] + data.epsilon, 0.2),
        (lambda F, data: data.values - data.old_values + data.log_probs - data.old_log_probs + data.kl, 0),
        (lambda F, data: F.sum(F.abs(data.outputs - data.old_outputs), axis=1), 0),
        (lambda F, data: F.sum(F.ones_like(data.outputs) * data.rewards.reshape((-1, 1)), axis=1), 2),  # It broadcasts.
    ],
)
def test_each_terms_mean_is_a_column(train, term, mean, eager):
    run = train(env=toy("Counter"), loss_function=adding(term), learning_rate=0, total_steps=32, eager=eager)
    assert column(run, "mine") == pytest.approx([mean], abs=1e-6)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (adding(lambda F, data: F.mean(data.values)), r"'mine' must have the shape \(B,\)"),
        (adding(lambda F, data: data.values.reshape((-1, 1))), r"it has \(7, 1\)"),
        (adding(lambda F, data: F.broadcast_sub(data.values, F.mean(data.values))), "mixes the samples"),
        (adding(lambda F, data: 3), "must be an array"),
        (lambda F, data, config: data.values, 'named "loss"'),
        (lambda F, data, config: {"loss": data.values, "step": data.values}, "cannot be named 'step'"),
        (lambda F, data, config: {"loss": data.values, "=1+1": data.values}, "cannot be named"),
    ],
)
def test_a_wrong_loss_is_refused_before_the_run(train, tmp_path, loss, message):
    with pytest.raises(InputError, match=message):
        train(loss_function=loss)
    assert not (tmp_path / "run").exists()


class Broken(mx.optimizer.SGD):
    def update(self, index, weight, grad, state):
        weight -= grad.typo


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_function": adding(lambda F, data: data.typo)},
        {"loss_function": adding(lambda F, data: F.elemwise_add(data.values, data.outputs, name="typo"))},
        {"rollout_hook": lambda rollout: rollout.typo},
        {"optimizer": Broken},
    ],
    ids=["name", "shapes", "hook", "optimiser"],
)
def test_an_error_shows_the_users_line_before_the_run(train, tmp_path, settings):
    with pytest.raises((AttributeError, mx.MXNetError)) as caught:
        train(**settings)
    assert any("typo" in frame.line for frame in traceback.extract_tb(caught.tb))
    assert not (tmp_path / "run").exists()


@dataclass(frozen=True, kw_only=True)
class Weighted(ppo_mx.Config):
    weight: float | Schedule = 0.0


def test_a_subclass_takes_schedules():
    config = Weighted(**TINY, weight=Schedule(4, 0), loss_function=adding(lambda F, data: data.weight), log_interval=1)
    run = ppo_mx.train(config, "run")
    assert column(run, "mine") == column(run, "weight") == [4, 3, 2, 1]


class Reading(MlpActorCritic):
    def hybrid_forward(self, F, observations):
        print("largest", observations.asnumpy().max())
        return super().hybrid_forward(F, observations)


def test_eager_runs_a_block_that_reads_its_numbers(train, capsys):
    run = train(env=toy("Counter"), network_factory=lambda num_outputs: Reading(num_outputs), eager=True)
    assert "largest 3.0" in capsys.readouterr().out
    assert ppo_mx.load(run).act([[0]]).shape == (1,)


def test_a_loss_that_draws_noise_resumes_exactly(train):
    def noisy(F, data, config):
        return {"loss": data.values * F.random.normal_like(data.values)}

    assert_same_run(
        train("calm", loss_function=noisy), ppo_mx.resume(train(loss_function=noisy, callbacks=stop_at(64)))
    )


def test_a_hook_sees_true_successors_and_its_changes_reach_the_loss(train):
    def hook(rollout, state, step):
        state["calls"] = state.get("calls", 0) + 1
        rollout.rewards *= 3
        rollout["gain"] = (rollout.next_observations - rollout.observations)[..., 0]
        return {"calls": state["calls"], "seen_at": step}

    loss = adding(lambda F, data: data.gain + data.rewards)
    run = train(env=toy("Chain"), rollout_hook=hook, loss_function=loss, log_interval=1, callbacks=stop_at(64))
    ppo_mx.resume(run)
    assert [column(run, name) for name in ("mine", "calls", "seen_at")] == [[4] * 4, [1, 2, 3, 4], [0, 32, 64, 96]]
    assert column(run, "return_mean") == [3] * 4  # Scores stay the env's.


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda rollout: setattr(rollout, "values", rollout.values), "'values' cannot be set"),
        (lambda rollout: setattr(rollout, "bonus", np.zeros(5)), r"begins with \(T, N\)"),
        (lambda rollout: rollout.rewards + 1, "in place"),
        (lambda rollout, state: state.update(file=object()), "cannot hold the object at state/file"),
        (lambda rollout, weather: None, "arguments by name: state"),
    ],
)
def test_a_wrong_hook_is_refused(train, hook, message):
    with pytest.raises(InputError, match=message):
        train(rollout_hook=hook)


def scaled(rollout, factor):
    rollout.rewards *= factor


def test_a_partial_is_saved_with_its_keywords(train):
    run = train(rollout_hook=functools.partial(scaled, factor=2.0))
    assert ppo_mx.load(run).config.rollout_hook == "test_own_loss:scaled(factor=2.0)"
    assert not np.array_equal(weights(run), weights(train("plain")))
