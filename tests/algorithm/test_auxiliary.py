import math

import numpy as np
import pytest

import ppo_mx
from helpers import assert_same_run, column, stop_at, tiny, toy, weights
from ppo_mx import Batch, InputError
from ppo_mx.algorithm.auxiliary import AuxiliaryPhase, auxiliary_loss
from ppo_mx.arrays import SEQUENCE_POSITIONS, Fields
from ppo_mx.run_folder.folder import RunFolder
from ppo_mx.runtime.engine import mx

EVERY_THIRD = {"auxiliary_interval": 3, "total_steps": 192, "log_interval": 1}


@pytest.mark.parametrize(("settings", "error"), [({"value_clip_range": 0.1}, 9), ({"value_loss": "huber"}, 2.5)])
def test_the_loss_by_hand(settings, error):
    numbers = {"values": 1, "value_targets": 4, "value_weight": 0.5, "kl": 0.25}
    data = Fields({name: mx.nd.array([number]) for name, number in numbers.items()})
    assert auxiliary_loss(mx.nd, data, tiny(clone_weight=2, **settings))["loss"].asscalar() == error / 2 + 0.5


class RecordingLearner:
    def __init__(self, **settings):
        self.config = tiny(**settings)
        self.rng = np.random.default_rng(0)
        self.reward_scale = 1
        self.chunks = []

    def predict(self, observations, states):
        return Fields({"outputs": observations + len(self.chunks)})

    def fit(self, loss, samples, epochs):
        self.chunks.append(samples)


def test_each_epoch_mixes_every_sample_once_at_the_present_scale():
    phase, learner = AuxiliaryPhase(), RecordingLearner(auxiliary_interval=2, auxiliary_epochs=2)
    for rows, scale in ((np.arange(4.0), 1), (np.arange(4.0, 8), 2)):
        assert not learner.chunks
        learner.reward_scale = scale
        phase.store(learner, Batch(observations=rows, value_targets=rows / scale))
        phase.run_if_due(learner)
    assert [(chunk.observations < 4).tolist() for chunk in learner.chunks] == [[True, True, False, False]] * 4
    for epoch in (Batch.join(learner.chunks[:2]), Batch.join(learner.chunks[2:])):
        assert sorted(epoch.observations) == list(range(8))
        assert epoch.value_targets.tolist() == (epoch.observations / 2).tolist()
        assert epoch.old_outputs.tolist() == epoch.observations.tolist()
    assert phase.rollouts == []


def test_a_sequence_stays_whole_and_no_chunk_is_empty():
    phase, learner = AuxiliaryPhase(), RecordingLearner(auxiliary_interval=3, sequence_length=4)
    for rows in np.arange(12).reshape(3, 4):
        phase.store(learner, Batch({SEQUENCE_POSITIONS: rows}, observations=rows, value_targets=rows))
    phase.run_if_due(learner)
    assert [chunk.observations.tolist() for chunk in learner.chunks] == np.arange(12).reshape(3, 4).tolist()


def test_the_value_learns_while_the_policy_is_held(train):
    def phases(weight):
        settings = {"auxiliary_epochs": 8, "shared_trunk": True, "learning_rate": 3e-3, "scale_rewards": True}
        run = train(str(weight), clone_weight=weight, **EVERY_THIRD, **settings)
        return [column(run, name) for name in ("gradient_steps", "value_loss", "auxiliary_value_loss", "auxiliary_kl")]

    (steps, errors, auxiliary_errors, held), (*_, free) = phases(100), phases(0)
    assert steps == [4, 4, 4 + 8 * 6] * 2
    assert auxiliary_errors[2] < min(errors[:3])
    assert held[2] < free[2] / 5


def test_a_run_resumes_exactly_between_phases(train):
    stopped = ppo_mx.train(tiny(**EVERY_THIRD), "stopped", callbacks=stop_at(64))
    assert_same_run(ppo_mx.resume(stopped), train(**EVERY_THIRD))


@pytest.mark.slow
def test_the_waiting_rollouts_follow_a_change_of_workers(cli):
    run = ppo_mx.train(tiny(**EVERY_THIRD | {"total_steps": 32}), "run")
    for workers, steps in ((2, 64), (1, 96)):
        assert cli("resume", run, f"--workers={workers}", f"--total-steps={steps}")[0] == 0
    assert [start["workers"] for start in RunFolder(run).starts()] == [1, 2, 1]
    assert column(run, "gradient_steps") == [4, 4, 4 + 6]


def test_a_dict_with_memory_masks_gsde_and_bins(train):
    everything = {"drop_observations": "more.1", "action_masks": True, "memory": "gru", "gsde_interval": 2}
    binned = {"value_bins": 21, "scale_rewards": True}
    run = train(env=toy("Everything"), memory_size=4, picture_layout="flat", **EVERY_THIRD, **everything, **binned)
    assert 0 < column(run, "auxiliary_value_loss")[2] < math.log(21)


def test_it_is_the_same_when_eager(train):
    settings = EVERY_THIRD | {"optimizer": "sgd", "learning_rate": 0.01, "shared_trunk": True}
    assert weights(train("eager", eager=True, **settings)) == pytest.approx(weights(train(**settings)), abs=1e-4)


def test_a_fitted_baseline_is_refused(train):
    with pytest.raises(InputError, match="auxiliary_interval"):
        train(baseline="fitted", **EVERY_THIRD)
