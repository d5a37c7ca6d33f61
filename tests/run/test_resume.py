import json
import shutil

import pytest

import ppo_mx
from atari import AtariConfig, native
from benchmarks.kills import disturb
from command import PPO_MX
from helpers import TINY, assert_same_run, column, saved_steps, stop_at, toy
from ppo_mx import Schedule
from ppo_mx.envs import runner
from ppo_mx.parallel.children import child_environment
from ppo_mx.run_folder.checkpoints import POLICY, TRAINING
from ppo_mx.run_folder.folder import RunFolder

STATEFUL = {"normalize_observations": True, "scale_rewards": True, "learning_rate": Schedule(0.01, 0)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"epsilon": Schedule(1, 0)},
        {"env": "LunarLander-v3", "env_workers": 1},
        {"env": "Hopper-v5", "value_loss": "huber", "weight_decay": 0.01},
        {"env": "Pendulum-v1", "paths": 3, "max_path_length": 10, "baseline": "fitted", "action_bounding": "tanh"},
    ],
    ids=str,
)
def test_a_moved_run_resumes_exactly(train, tmp_path, settings):
    settings = {**STATEFUL, "log_interval": 1, **settings}
    calm = train("calm", **settings)
    moved = ppo_mx.resume(train(callbacks=stop_at(60), **settings).rename(tmp_path / "déjà vu"))
    assert_same_run(calm, moved)
    assert column(calm, "loss") == column(moved, "loss")
    starts = json.loads((moved / "run.json").read_text())["starts"]
    assert [start["step"] for start in starts] == [0, column(calm, "step")[1]]


@pytest.mark.slow
@pytest.mark.parametrize(("scenario", "kills"), [("CartPole", 3), ("Native Atari, two workers", 2)])
def test_killed_runs_end_as_if_left_alone(tmp_path, monkeypatch, scenario, kills):
    monkeypatch.setenv("PYTHONPATH", child_environment()["PYTHONPATH"])
    outcome = disturb(scenario, kills, tmp_path, ppo_mx=PPO_MX)
    assert outcome.kills > 0
    assert outcome.identical


def test_a_run_without_a_checkpoint_starts_again(train):
    run = train()
    shutil.rmtree(run / "checkpoints")
    assert_same_run(ppo_mx.resume(run), train("calm"))
    assert column(run, "step") == [32, 128]


def test_extending_stretches_only_schedules_without_a_duration(cli, train):
    run = train(log_interval=1, total_steps=64, learning_rate=Schedule(0.004, 0), epsilon=Schedule(1, 0, 64))
    assert "is finished" in cli("resume", run).err
    assert cli("resume", run, "--total-steps", "1.28e2").status == 0
    assert column(run, "learning_rate") == pytest.approx([0.004, 0.002, 0.002, 0.001])
    assert column(run, "epsilon") == [1, 0.5, 0, 0]


def test_an_env_that_does_not_repeat_itself_begins_afresh(cli, train):
    run = train(env=toy("Unseeded"), callbacks=stop_at(64))
    assert "did not repeat itself" in cli("resume", run).err
    assert saved_steps(run) == [64, 128]


def test_a_long_episode_begins_afresh(cli, train, monkeypatch):
    monkeypatch.setattr(runner, "MAX_REPLAY_STEPS", 20)
    assert "too long to replay" in cli("resume", train(env=toy("Endless"), callbacks=stop_at(64))).err


@pytest.mark.slow
def test_native_atari_resumes_exactly_across_games_and_seeded_resets(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(native, "REPLAYED_STEPS", 0)
    monkeypatch.setattr(native, "FEWEST_STEPS_BETWEEN_SEEDS", 200)
    small = {"frame_height": 36, "frame_width": 36, "hidden_sizes": 8, "conv_filters": (4, 4, 4), "minibatch_size": 96}
    game = {"sticky_actions": 0.25, "fresh_start_on_life_loss": True, "normalize_pictures": True}
    config = AtariConfig(
        **TINY | small | game | {"num_envs": 3, "horizon": 32, "total_steps": 1900, "optimizer": "soap"}
    )
    run = ppo_mx.train(config, "run", callbacks=stop_at(1500))
    _, training = RunFolder(run).checkpoints.read_first_whole(saved_steps(run), (POLICY, TRAINING))
    assert len({len(env["actions"]) for env in training["envs"]}) > 1
    assert cli("resume", run).err.splitlines()[1].startswith("step ")  # It has no doubt to tell.
    assert_same_run(run, ppo_mx.train(config, tmp_path / "calm"))


def test_a_rate_that_has_fallen_to_zero_is_refused(cli, train):
    run = train(learning_rate=Schedule(0.01, 0, 128))
    for outcome in (cli("resume", run, "--total-steps=256"), cli("train", run, "--total-steps=256")):
        assert (outcome.status, "nothing would be learned" in outcome.err) == (2, True)
    assert ppo_mx.load(run).config.total_steps == 128


def test_a_resume_says_where_a_function_must_keep_its_state(cli, train):
    run = train(rollout_hook=lambda rollout: None, callbacks=stop_at(64))
    assert "all that your rollout_hook must remember is in `state`" in cli("resume", run).err
    assert "exact" not in cli("resume", train("plain", callbacks=stop_at(64))).err


def test_one_command_starts_a_run_and_resumes_it(cli, train, tmp_path):
    module = tmp_path / "idea.py"
    module.write_text(f"import ppo_mx\nconfig = ppo_mx.Config(**{TINY}, checkpoint_interval=64)")
    line = ["train", module, "--run-dir=run", "--resume"]
    assert cli(*line).out == "run\n"
    assert "is finished" in cli(*line).err
    shutil.rmtree(RunFolder("run").checkpoints.path(128))
    assert "has gamma 0.99, not 0.5" in cli(*line, "--gamma=0.5").err
    assert "Resuming at step 64" in cli(*line).err
    assert_same_run(tmp_path / "run", train("calm"))
    module.write_text(module.read_text() + "\ncallbacks = [lambda iteration: None]")
    assert "has other code" in cli(*line).err
    assert "needs --run-dir" in cli("train", module, "--resume").err
