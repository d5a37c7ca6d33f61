import json
import sys

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController, threadpool_info

import ppo_mx
from helpers import TINY, TINY_FLAGS, assert_same_run, column, saved_steps, toy, weights
from ppo_mx import Schedule
from toy_envs import Counter


def test_intervals_fire_once_for_each_crossing_and_at_the_end(train):
    run = train(num_envs=3, horizon=7, total_steps=140, log_interval=50, checkpoint_interval=60, keep_checkpoints=9)
    assert column(run, "step") == [21, 63, 105, 147]
    assert saved_steps(run) == [63, 126, 147]
    run = train("evaluated", num_envs=3, horizon=7, total_steps=140, eval_interval=40, eval_episodes=1)
    assert column(run, "step", "evaluations") == [42, 84, 126, 147]


def test_a_seed_fixes_a_run_and_reports_do_not_touch_it(train):
    settings = {"normalize_observations": True, "scale_rewards": True, "epsilon": 0.2}
    busy = train("busy", log_interval=1, eval_interval=1, checkpoint_interval=1, tensorboard=True, **settings)
    assert_same_run(train(**settings), busy)
    assert not np.array_equal(weights(busy), weights(train("other", seed=2, **settings)))


@pytest.mark.slow
@pytest.mark.parametrize("openmp_first", [False, True])
def test_threads_apply_in_whatever_order_the_libraries_are_found(train, monkeypatch, openmp_first):
    find_libraries, seen = ThreadpoolController.__init__, []

    def find_in_order(self):
        find_libraries(self)
        self.lib_controllers.sort(key=lambda library: library.user_api, reverse=openmp_first)

    def openmp_threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "openmp"}

    monkeypatch.setattr(ThreadpoolController, "__init__", find_in_order)
    train(threads=2, total_steps=32, callbacks=[lambda _: seen.append(openmp_threads())])
    assert (seen, openmp_threads()) == ([{2}], {1})


def test_schedules_are_logged(train):
    run = train(log_interval=1, epsilon=Schedule(1, 0.5, 64), learning_rate=Schedule(0.004, 0))
    assert column(run, "epsilon") == [1, 0.75, 0.5, 0.5]
    assert column(run, "learning_rate") == pytest.approx([0.004, 0.003, 0.002, 0.001])


@pytest.mark.parametrize("name", ["epsilon", "learning_rate", "clip_range", "value_clip_range"])
def test_schedules_apply(train, name):
    constant, falling = (
        train(label, **{"learning_rate": 0.05, name: value})
        for label, value in (("constant", 0.05), ("falling", Schedule(0.05, 0.001, 32)))
    )
    assert not np.array_equal(weights(constant), weights(falling))


def test_episodes_are_logged_at_their_steps(train):
    run = train(env=toy("Counter"), horizon=8, total_steps=16)
    assert (run / "episodes.csv").read_text() == "step,return,length\n8,4.0,4\n8,4.0,4\n16,4.0,4\n16,4.0,4\n"


def test_a_run_describes_itself(train):
    (start,) = json.loads((train() / "run.json").read_text())["starts"]
    assert (start["versions"]["mxnet"], start["precision"], start["step"]) == ("1.9.1", "float32", 0)
    assert start.keys() >= {"command", "git_commit", "hardware"}


def test_a_callback_sees_logs_and_stops(train):
    seen = []

    def callback(iteration):
        seen.append(iteration.metrics["step"])
        if iteration.step >= 64:
            iteration.log("my/value", iteration.policy.value(np.zeros((1, 4))).size)
        if iteration.step == 96:
            iteration.stop()

    run = train(callbacks=[callback], log_interval=1)
    assert seen == [32, 64, 96]
    assert column(run, "my/value") == [None, 1, 1]
    assert saved_steps(run) == [96]


@pytest.mark.parametrize("name", ["=SUM(A1)", "loss", ""])
def test_a_metric_name_is_new_and_no_formula(train, name):
    with pytest.raises(ppo_mx.InputError, match="cannot be named"):
        train(callbacks=[lambda iteration: iteration.log(name, 1)])


def test_a_target_return_ends_the_run_for_good(train):
    run = train(env=toy("Counter"), target_return=4)
    assert saved_steps(ppo_mx.resume(run)) == [64]  # The first iteration has only 8 episodes.


def test_a_terminal_gets_a_bar(cli, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    shown = cli("train", "cartpole", *TINY_FLAGS).err
    assert all(part in shown for part in ("\x1b[", "step 128/128", "return", "left"))


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({}, "CartPole-v1"),
        ({"env_factory": "toy_envs:Counter"}, "toy_envs-Counter"),
        ({"env_factory": Counter}, "Counter"),
        ({"env_factory": Counter, "env": "Easy"}, "Easy"),
    ],
)
def test_a_new_folder_is_named_after_what_is_trained(settings, name):
    assert ppo_mx.train(ppo_mx.Config(**TINY | settings)).name.startswith(f"{name}-seed")
