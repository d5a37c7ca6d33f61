"""Each idea's own code, on settings of the tests'."""

import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ppo_mx
from atari import AtariConfig
from experiments.ideas import adaptive_kl, dual_clip, impala, reward_head, rnd
from helpers import ROOT, TINY, TINY_FLAGS, assert_same_run, column, needs_bfloat16, toy
from ppo_mx.arrays import Fields
from ppo_mx.backend.engine import mx
from toy_envs import Toy

KL = {"loss_function": adaptive_kl.kl_penalty_loss, "rollout_hook": adaptive_kl.adapt_beta}
REWARD_HEAD = {"network_factory": reward_head.WithRewardHead, "loss_function": reward_head.reward_head_loss}
RND = {"network_factory": rnd.WithNovelty, "rollout_hook": rnd.add_bonus, "loss_function": rnd.rnd_loss}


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
    rollout = SimpleNamespace()
    adaptive_kl.adapt_beta(rollout, {"beta": 4}, {"kl": kl}, adaptive_kl.AdaptiveKlConfig(kl_target=0.01))
    assert rollout.beta == beta


@pytest.mark.parametrize(
    ("kind", "settings", "metric"),
    [
        (adaptive_kl.AdaptiveKlConfig, KL, "beta"),
        (rnd.RndConfig, RND | {"optimizer": "mxnet.optimizer:Adam", "workers": 2}, "novelty"),
    ],
    ids=["adaptive KL", "RND"],
)
def test_an_idea_resumes_exactly(kind, settings, metric):
    config = kind(**TINY, **settings, log_interval=1)
    calm = ppo_mx.train(config, "calm")
    assert_same_run(calm, ppo_mx.resume(ppo_mx.train(config.replace(total_steps=64), "run"), total_steps=128))
    assert column("run", metric) == column(calm, metric)
    assert len(set(column(calm, metric))) == 4


@pytest.mark.parametrize("precision", ["float32", pytest.param("bfloat16", marks=needs_bfloat16)])
def test_the_reward_head_learns_the_reward(precision):
    settings = {"env": toy("Cue"), "total_steps": 1600, "learning_rate": 0.01, "epsilon": 0.5, "precision": precision}
    first, last = column(
        ppo_mx.train(reward_head.RewardHeadConfig(**TINY | REWARD_HEAD | settings), "run"), "reward_error"
    )
    assert last < 0.01 < 0.2 < first


class Corridor(Toy):
    """Only its far end pays. A step back undoes three, so random play never gets there."""

    length = 30
    place = 0

    def observe(self):
        self.place *= self.time > 0
        return np.array([self.place / 4], np.float32)

    def pay(self, action):
        self.place = min(self.place + 1, 20) if action else max(self.place - 3, 0)
        return float(self.place == 20)


@pytest.mark.parametrize(("bonus", "solves"), [(0.5, True), (0, False)])
def test_only_curiosity_finds_the_far_end(bonus, solves):
    settings = {
        "num_envs": 8,
        "horizon": 30,
        "minibatch_size": 120,
        "epochs": 4,
        "total_steps": 12_000,
        "learning_rate": 1e-3,
    }
    config = rnd.RndConfig(**TINY | RND | settings, env_factory=Corridor, bonus_weight=bonus)
    assert (column(ppo_mx.train(config, "run"), "return_mean")[-1] > 1) == solves


def test_the_impala_trunk_trains_on_atari():
    config = AtariConfig(**TINY, network_factory=impala.impala, frame_height=32, frame_width=32, log_interval=1)
    run = ppo_mx.train(config.replace(total_steps=64), "run")
    assert min(column(run, "grad_norm")) > 0
    assert ppo_mx.load(run).act(np.zeros((1, 4, 32, 32), np.uint8)).shape == (1,)


def test_an_idea_is_swept_over_its_own_setting(cli):
    flags = ["--seeds=1", "--grid", "dual-clip", "2", "3,2", "--sweep-dir=sweep"]
    assert cli("sweep", ROOT / "experiments/ideas/dual_clip.py", *TINY_FLAGS, *flags).status == 0
    assert [column(run, "dual_clip")[0] for run in sorted(Path("sweep").glob("*/"))] == [2, 3]
