import json
import sys

import numpy as np
import pytest

import ppo_mx
from helpers import column, run_process, saved_steps, toy
from ppo_mx.run_folder.folder import RunFolder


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
