"""A user's distribution: it is traced once, and may hold its noise for several steps."""

from pathlib import Path

import numpy as np
import pytest

from helpers import collect, collecting, column, tiny, toy
from ppo_mx import InputError
from ppo_mx.distributions import Distribution

DEVIATION = 1.0
MANY_SAMPLES = {"env": toy("Target"), "horizon": 256, "total_steps": 1536, "log_interval": 1}


@pytest.fixture(autouse=True)
def first_deviation(monkeypatch):
    monkeypatch.setitem(globals(), "DEVIATION", 1.0)


class Unit(Distribution):
    parameter_names = ("means",)

    def sample(self, F, noise, means):
        return means + noise

    def log_prob(self, F, samples, means):
        return -0.5 * F.square(samples - means)

    def deterministic(self, F, means):
        return means


class ReadsInSample(Unit):
    def sample(self, F, noise, means):
        return means + DEVIATION * noise


class ReadsInLogProb(Unit):
    def log_prob(self, F, samples, means):
        return -0.5 * F.square((samples - means) / DEVIATION)


class ReadsInForward(Unit):
    def hybrid_forward(self, F, means):
        return [means * DEVIATION]


class DrawsWithNumpy(Unit):
    def sample(self, F, noise, means):
        return means + np.random.normal()


def halve_the_number(learner, batch):
    global DEVIATION
    DEVIATION /= 2


@pytest.mark.parametrize(
    ("distribution", "eager"),
    [(ReadsInSample, False), (ReadsInSample, True), (ReadsInLogProb, False), (ReadsInForward, False)],
)
def test_a_python_number_that_changes_stops_the_run(train, distribution, eager):
    with pytest.raises(InputError, match="distribution reads a Python value that has changed"):
        train(env=toy("Target"), distribution=distribution, update_function=halve_the_number, eager=eager)


def test_a_python_number_that_stays_is_fine(train):
    assert column(train(env=toy("Target"), distribution=ReadsInSample), "step")[-1] == 128


@pytest.mark.parametrize("eager", [False, True])
def test_numpys_generator_is_refused_before_the_run(train, eager):
    with pytest.raises(InputError, match="Make samples from `noise`"):
        train(env=toy("Target"), distribution=DrawsWithNumpy, eager=eager)
    assert not Path("run").exists()


class KeepsItsDeviation(Distribution):
    parameter_names = ("means", "deviations")

    def __init__(self, size):
        super().__init__(size)
        self.outputs_per_action = 1
        self.deviation = self.params.get("deviation", shape=(1, 1), init="ones", grad_req="null")

    def hybrid_forward(self, F, means, deviation):
        return means, F.broadcast_mul(F.ones_like(means), deviation)

    def sample(self, F, noise, means, deviations):
        return means + deviations * noise

    def log_prob(self, F, samples, means, deviations):
        return -0.5 * F.square((samples - means) / deviations) - F.log(deviations)

    def deterministic(self, F, means, deviations):
        return means


def test_a_number_in_a_parameter_follows_as_the_message_advises(train):
    def halve_the_weight(learner, batch):
        learner.set_weights({"distribution.deviation": learner.weights()["distribution.deviation"] / 2})
        return {"deviation": np.std(batch.actions[:, 0] - batch.old_outputs[:, 0])}

    run = train(distribution=KeepsItsDeviation, update_function=halve_the_weight, **MANY_SAMPLES)
    assert column(run, "deviation") == pytest.approx([1, 0.5, 0.25], rel=0.1)


class Held(Unit):
    noise_interval = 4


def test_noise_is_held_for_its_interval():
    with collecting(tiny(env=toy("Target"), distribution=Held, horizon=8)) as (collector, _):
        rollout = collect(collector)
    noise = (rollout.actions - rollout.outputs)[..., 0]
    assert noise == pytest.approx(noise[[0, 0, 0, 0, 4, 4, 4, 4]], abs=1e-6)
    assert len(np.unique(noise[[0, 4]])) == 4
