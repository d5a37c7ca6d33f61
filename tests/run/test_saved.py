"""What is scored, or trained on, is the policy and the code that the user has named. Otherwise it is refused."""

import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import ppo_mx
from helpers import TINY
from ppo_mx.distributions import Gaussian
from ppo_mx.networks import MlpActorCritic, nn
from ppo_mx.run.saved import load_agent
from ppo_mx.run_folder.folder import RunFolder

MODULE = f"""
import gymnasium as gym
import ppo_mx

def make():
    return gym.wrappers.TransformReward(gym.make("CartPole-v1", max_episode_steps=1), lambda reward: 100)

config = ppo_mx.Config(env_factory=make, **{TINY})
"""


def test_a_policy_file_is_not_scored_on_code_that_may_have_changed(cli):
    Path("mine.py").write_text(MODULE)
    assert cli("train", "mine.py", "--run-dir=run", "--total-steps=32").status == 0
    inside = RunFolder("run").policy_path("latest")
    outside = shutil.copy(inside, "copy.safetensors")
    Path("mine.py").write_text(MODULE.replace(": 100", ": 1"))
    refused = cli("evaluate", outside)
    assert (refused.status, "modules/mine.py" in refused.err) == (2, True)
    assert "mean return 100.00" in cli("evaluate", inside).out
    assert "mean return 1.00" in cli("evaluate", outside, "--current-code").out
    assert ppo_mx.load(outside).config.horizon == TINY["horizon"]


def test_the_best_checkpoint_must_still_be_there(train):
    folder = RunFolder(train(total_steps=64, checkpoint_interval=32))
    folder.evaluations.append([{"step": 32, "mean_return": 9}, {"step": 64, "mean_return": 5}])
    assert ppo_mx.load(folder.path, checkpoint="best").step == 32
    shutil.rmtree(folder.checkpoints.path(32))
    with pytest.raises(ppo_mx.InputError, match="at step 32, is missing"):
        ppo_mx.load(folder.path, checkpoint="best")


def paying_gamma(config):
    return gym.wrappers.TransformReward(gym.make("CartPole-v1", max_episode_steps=1), lambda reward: config.gamma)


def test_evaluate_takes_only_settings_that_can_change_the_play(train):
    run = train(total_steps=32)
    for setting in ({"learning_rate": 1}, {"gamma": 0.5}, {"label": "other"}, {"precision": "float32"}):
        with pytest.raises(ppo_mx.InputError, match="cannot change how the policy plays"):
            ppo_mx.evaluate(run, **setting)
    assert ppo_mx.evaluate(run, episodes=10, gamma=0.99)["changed_settings"] == {}
    reading = train("reading", env_factory=paying_gamma, total_steps=32)
    assert ppo_mx.evaluate(reading, gamma=0.5)["mean_return"] == 0.5


class Held(Gaussian):
    noise_interval = 5


def test_a_distribution_of_the_users_holds_its_noise_when_it_is_scored(train):
    saved = load_agent(train(env="Pendulum-v1", distribution=Held, total_steps=32))
    saved.evaluate(eval_deterministic=False, eval_episodes=1, eval_max_steps=2)
    assert saved.agent.distribution.noise_interval == 5


def with_relu(num_outputs):
    return MlpActorCritic(num_outputs, activation="relu")


def with_head(default_network):
    return default_network.add_head("extra", nn.Dense(1))


@pytest.mark.slow
def test_init_from_gives_the_same_policy_or_is_refused(train, capsys):
    settings = {"env": "Pendulum-v1", "state_dependent_std": True, "scale_rewards": True, "total_steps": 32}
    source = train("source", **settings)
    settings |= {"init_from": source, "learning_rate": 0}
    refused = [
        ({"initial_log_std": -1}, "has initial_log_std"),
        ({"scale_rewards": False}, "has scale_rewards"),
        ({"network_factory": with_relu}, "gives different outputs and values"),
    ]
    for changes, message in refused:
        with pytest.raises(ppo_mx.InputError, match=message):
            train(**settings | changes)

    heir = train("heir", network_factory=with_head, **settings)
    assert capsys.readouterr().err.endswith("Those weights are new.\n")
    before, now = (ppo_mx.load(run).predict(np.ones((1, 3))).outputs for run in (source, heir))
    assert now == pytest.approx(before)
    train("deeper", hidden_sizes=(64, 64, 64), **settings)
    assert "begins with different outputs and values" in capsys.readouterr().err


def test_init_from_a_params_file_says_how_to_load_it(train):
    Path("old.params").write_bytes(b"weights")
    with pytest.raises(ppo_mx.InputError, match=r"block.load_parameters\(.*old.params"):
        train(init_from="old.params")


def test_an_auxiliary_buffer_that_cannot_fit_is_refused_at_once(train):
    with pytest.raises(ppo_mx.InputError, match="Lower auxiliary_interval"):
        train(auxiliary_interval=10**12, total_steps=10**15)
    assert not Path("run").exists()
    assert train(auxiliary_interval=10**12, total_steps=32).exists()  # So short a run cannot fill it.
