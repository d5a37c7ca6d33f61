import json
import sys

import gymnasium as gym
import numpy as np
import pytest

import ppo_mx
from helpers import column, needs_python_3_11, run_process, saved_steps, toy
from ppo_mx.run_folder.folder import RunFolder
from toy_envs import Toy


def test_json_output_and_seeds(cli, train):
    run = train()
    first, again, other = (
        json.loads(cli("evaluate", run, "--episodes=13", "--sampled", "--json", f"--seed={seed}").out)
        for seed in (5, 5, 6)
    )
    assert first == again
    assert first["returns"] != other["returns"]
    assert (len(first["returns"]), first["mean_return"]) == (13, pytest.approx(np.mean(first["returns"])))


def test_an_endless_env_ends_at_the_cap(cli, train):
    outcome = cli("evaluate", train(env=toy("Endless"), eval_max_steps=7), "--episodes=3")
    assert "deterministic actions: mean return 7.00 +- 0.00 over 3 episodes, 3 capped" in outcome.out
    assert "The score is partial: eval_max_steps cut 3" in outcome.out


class PaysAtTheEnd(Toy):
    length = 12

    def pay(self, action):
        return float(self.time == 11)


def vector_with_a_limit(num_envs):
    return gym.vector.SyncVectorEnv([lambda: gym.wrappers.TimeLimit(PaysAtTheEnd(), 20)] * num_envs)


@pytest.mark.parametrize(
    ("settings", "mean", "cut"),
    [
        ({"env_factory": PaysAtTheEnd, "env_wrappers": "TimeLimit(max_episode_steps=20)"}, 1, 0),
        ({"env_factory": vector_with_a_limit, "num_envs": 1}, 1, 0),
        pytest.param(
            {"env": "MountainCar-v0", "vector_env": "envpool", "env_kwargs": {"max_episode_steps": 20}},
            -20,
            0,
            marks=needs_python_3_11,
        ),
        ({"env_kwargs": {"max_episode_steps": 7}, "vector_env": "gymnasium"}, 7, 0),
        ({"env_factory": PaysAtTheEnd}, 0, 1),
    ],
    ids=["single", "sync", "envpool", "gymnasium", "no limit"],
)
def test_the_default_cap_keeps_to_the_envs_time_limit_or_marks_the_score(train, monkeypatch, settings, mean, cut):
    monkeypatch.setattr("ppo_mx.run.evaluation.DEFAULT_MAX_STEPS", 5)
    run = train(**settings, total_steps=1, eval_interval=1, eval_episodes=1, eval_max_steps=None)
    assert (column(run, "mean_return", "evaluations"), column(run, "cut", "evaluations")) == ([mean], [cut])


class Still(Toy):
    """It always looks the same, and counts the runs of equal actions. Its episodes are of two lengths."""

    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    @property
    def length(self):
        return 12 if self.cue else 6

    def observe(self):
        return np.ones(1, np.float32)

    def pay(self, action):
        is_new = self.time == 0 or abs(action[0] - self.last) > 1e-6
        self.last = action[0]
        return float(is_new)


@pytest.mark.parametrize(("interval", "horizon", "runs"), [(4, 16, {6: 2, 12: 3}), (100, 6, {6: 1, 12: 2})])
def test_a_sampled_evaluation_holds_gsde_noise_as_training_does(train, monkeypatch, interval, horizon, runs):
    monkeypatch.setattr("ppo_mx.envs.probe.may_remember", lambda layer, config: False)  # so that envs play together
    run = train(env_factory=Still, gsde_interval=interval, horizon=horizon, initial_log_std=-4, total_steps=1)
    score = ppo_mx.evaluate(run, episodes=10, deterministic=False)
    assert set(zip(score["lengths"], score["returns"], strict=True)) == set(runs.items())


def test_a_long_evaluation_notes_its_progress(cli, train, monkeypatch):
    run = train(env=toy("Endless"), eval_max_steps=7)
    assert "Evaluating" not in cli("evaluate", run, "--episodes=20").err
    monkeypatch.setattr("ppo_mx.run.progress.EVALUATION_NOTE_SECONDS", 0)
    outcome = cli("evaluate", run, "--episodes=20", "--json")
    assert "Evaluating: 10/20 episodes ended after 70 steps" in outcome.err
    assert json.loads(outcome.out)["mean_return"] == 7


def test_short_episodes_are_not_favoured(cli, train):
    result = json.loads(cli("evaluate", train(env=toy("ShortOrLong")), "--episodes=200", "--json").out)
    assert result["lengths"].count(20) == pytest.approx(100, abs=20)


def test_acting_ignores_epsilon(train):
    policy = ppo_mx.load(train(env=toy("Cue"), epsilon=0.5, learning_rate=0.02, total_steps=1000), seed=0)
    assert policy.act(np.ones((500, 1))).mean() > 0.95


@pytest.mark.slow
def test_normalisation_is_saved_and_frozen(train):
    observations, in_training = [[1000.0], [1001.0]], []
    run = train(
        env=toy("FarCue"),
        normalize_observations=True,
        scale_rewards=True,
        eval_interval=1,
        callbacks=[lambda iteration: in_training.append(iteration.policy.value(observations).tolist())],
    )
    assert RunFolder(run).read_policy()["observation_moments"]["count"] == 128
    program = f"import ppo_mx; p = ppo_mx.load('run'); p.act([[5.0]]); print(p.value({observations}).tolist())"
    assert json.loads(run_process(sys.executable, "-c", program).stdout) == in_training[-1]


def test_the_best_checkpoint_is_kept_beside_the_latest(train):
    run = train(total_steps=640, eval_interval=1, keep_checkpoints=1, eval_deterministic=False, learning_rate=0.3)
    _, best = max(zip(*(column(run, name, "evaluations") for name in ("mean_return", "step")), strict=True))
    assert saved_steps(run) == [best, 640]
    assert (ppo_mx.load(run, checkpoint="best").step, ppo_mx.load(run).step) == (best, 640)


def test_a_policy_file_loads_alone(train, tmp_path):
    run = train()
    expected = ppo_mx.load(run).value(np.ones((1, 4)))
    alone = next(run.rglob("policy.safetensors")).rename(tmp_path / "alone.safetensors")
    assert ppo_mx.load(alone).value(np.ones((1, 4))) == expected
