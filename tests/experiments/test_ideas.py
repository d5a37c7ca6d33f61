"""Each idea's own code, on settings of the tests'."""

import importlib
import inspect
import itertools
import math
import pkgutil
from pathlib import Path

import numpy as np
import pytest

import ppo_mx
from experiments import ideas
from experiments.ideas import adaptive_kl, drac, dual_clip, rnd
from experiments.small_envs import Corridor
from helpers import ROOT, TINY, TINY_FLAGS, assert_same_run, column, needs_bfloat16, stop_at, toy, weights
from ppo_mx.algorithm.hooks import USER_FUNCTIONS
from ppo_mx.arrays import Fields
from ppo_mx.run_folder.folder import RunFolder
from ppo_mx.runtime.engine import mx
from two_workers import call_on_two_workers

IDEAS = [module.name for module in pkgutil.iter_modules(ideas.__path__)]
OF_THE_IDEA = ("env", "env_factory", "network_factory", "distribution", "step_info_keys", *USER_FUNCTIONS)
SOON = {
    "ppg": {"phase_iterations": 3, "auxiliary_epochs": 1},
    "redo": {"recycle_interval": 1, "dormancy": 0.5},
    "lagrangian": {"cost_limit": -1, "horizon": 32},
    "squashed_gaussian": {"env": "Pendulum-v1"},
    "curriculum": {"promotion": 0.1},
    "impala": {"frame_height": 16, "frame_width": 16, "precision": "float32"},
}


def idea(name, **settings):
    """Its own code, on settings that no shipped preset has a part in."""
    module = importlib.import_module(f"experiments.ideas.{name}")
    config, source = module.config, inspect.getsource(module)
    own = {setting: getattr(config, setting) for setting in OF_THE_IDEA if f"{setting}=" in source}
    return type(config)(**TINY | own | SOON.get(name, {}) | {"log_interval": 1} | settings)


@pytest.fixture(scope="module")
def on_two_workers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ideas")
    call_on_two_workers(train_and_resume_all, cwd=folder)
    return folder


def train_and_resume_all():
    for name in IDEAS:
        config = idea(name, learning_rate=1e-3, total_steps=192)
        ppo_mx.train(config, f"{name}/calm")
        ppo_mx.resume(ppo_mx.train(config, f"{name}/resumed", callbacks=stop_at(96)))


@pytest.mark.slow
@pytest.mark.xdist_group("ideas")
@pytest.mark.parametrize("name", IDEAS)
def test_every_idea_is_exact_on_every_path(cli, on_two_workers, name):
    config = idea(name, optimizer="sgd", learning_rate=0.01, total_steps=96)
    fast, eager = (weights(ppo_mx.train(config.replace(eager=eager), str(eager))) for eager in (False, True))
    assert fast == pytest.approx(eager, abs=1e-4)

    calm, resumed = on_two_workers / name / "calm", on_two_workers / name / "resumed"
    assert [(start["workers"], start["step"] > 0) for start in RunFolder(resumed).starts()] == [(2, False), (2, True)]
    assert_same_run(resumed, calm)
    assert cli("export", calm, "--output=policy.onnx") == (0, "policy.onnx\n", "")


@pytest.mark.parametrize("name", IDEAS)
def test_every_idea_is_short(name):
    assert len((ROOT / f"experiments/ideas/{name}.py").read_text().splitlines()) <= 95


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("drac", {"env_factory": None}, "needs an env whose observation is one image"),
        ("squashed_gaussian", {"env": "CartPole-v1"}, "distribution is for continuous actions"),
        ("curriculum", {"env_factory": None}, "have an attribute 'start'"),
        ("kickstart", {"env": "Acrobot-v1"}, "takes a batch"),
        ("rnd", {"paths": 3, "max_path_length": 5}, "not paths"),
    ],
)
def test_an_idea_says_where_it_cannot_work(name, settings, message):
    with pytest.raises(ppo_mx.InputError, match=message):
        ppo_mx.train(idea(name, **settings), "run")
    assert not Path("run").exists()


@pytest.mark.parametrize("name", ["rnd", "ppg"])
def test_a_dict_with_memory_masks_and_gsde(name):
    everything = {"drop_observations": "more.1", "action_masks": True, "memory": "gru", "gsde_interval": 2}
    flat = {"picture_layout": "flat"} if name == "ppg" else {}
    run = ppo_mx.train(idea(name, env=toy("Everything"), memory_size=4, **everything, **flat), "run")
    assert column(run, "novelty" if name == "rnd" else "clone_kl")[2] >= 0


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"), [(5, -2, 6, 0), (2, -2, 4, 4), (5, 2, -2.4, 0), (0.5, 2, -1, -1)]
)
def test_dual_clip_by_hand(ratio, advantage, loss, gradient):
    zeros = ["old_log_probs", "entropy", "values", "value_targets", "entropy_weight", "value_weight"]
    numbers = dict.fromkeys(zeros, 0) | {
        "log_probs": math.log(ratio),
        "advantages": advantage,
        "clip_range": 0.2,
        "dual_clip": 3,
    }
    data = Fields({name: mx.nd.array([number]) for name, number in numbers.items()})
    data.log_probs.attach_grad()
    with mx.autograd.record():
        found = dual_clip.dual_clip_loss(mx.nd, data, dual_clip.DualClipConfig())["loss"]
    found.backward()
    assert (found.asscalar(), data.log_probs.grad.asscalar()) == pytest.approx((loss, gradient), abs=1e-5)


@pytest.mark.parametrize(("kl", "beta"), [(0.02, 8), (0.01, 4), (0.005, 2)])
def test_beta_follows_the_kl(kl, beta):
    assert adaptive_kl.next_beta(4, kl, 0.01) == beta


def test_beta_adapts_to_the_kl_after_the_update():
    # During a single step the KL is still 0.
    run = ppo_mx.train(idea("adaptive_kl", epochs=1, num_minibatches=1, learning_rate=0.05, kl_target=1e-4), "run")
    assert column(run, "beta")[:2] == [1, 2]


@pytest.mark.parametrize("precision", ["float32", pytest.param("bfloat16", marks=needs_bfloat16)])
def test_the_reward_head_learns_the_reward(precision):
    settings = {"env": toy("Cue"), "total_steps": 1600, "learning_rate": 0.01, "epsilon": 0.5, "precision": precision}
    first, *_, last = column(ppo_mx.train(idea("reward_head", **settings), "run"), "reward_error")
    assert last < 0.01 < 0.2 < first


@pytest.mark.slow
def test_curiosity_goes_further_than_chance():
    def note_furthest(rollout):
        return {"furthest": rollout.observations.argmax(axis=2).max()}

    settings = {"num_envs": 8, "horizon": 40, "minibatch_size": 160, "epochs": 4, "total_steps": 16_000}
    config = idea("rnd", **settings, learning_rate=2e-3, env_factory=Corridor, bonus_weight=0.5, predictor_rate=1)
    furthest = column(ppo_mx.train(config.replace(rollout_hook=note_furthest), "run"), "furthest")
    assert max(furthest) >= 15 > 10 > furthest[0]


def test_rnds_deviation_by_hand():
    assert rnd.return_deviation(np.array([[2], [3]]), 0.5, {}) == 1  # The sums are 2 and 4.


def test_a_shift_moves_the_whole_image():
    images = np.zeros((200, 2, 5, 5), np.uint8)
    images[:, :, 2, 2] = 9
    moved = drac.shifted(images, 1, np.random.default_rng(0))
    assert (moved.sum(axis=(2, 3)) == 9).all()
    assert (moved[:, 0] == moved[:, 1]).all()
    assert set(map(tuple, np.argwhere(moved[:, 0])[:, 1:])) == set(itertools.product((1, 2, 3), repeat=2))


@pytest.mark.slow
def test_an_idea_is_swept_over_its_own_setting(cli):
    flags = ["--seeds=1", "--grid", "dual-clip", "2", "3,2", "--sweep-dir=sweep"]
    Path("dual.py").write_text(inspect.getsource(dual_clip).replace("experiments.hyperparams", "frozen_presets"))
    assert cli("sweep", "dual.py", *TINY_FLAGS, *flags).status == 0
    assert [column(run, "dual_clip")[0] for run in sorted(Path("sweep").glob("*seed*/"))] == [2, 3]
