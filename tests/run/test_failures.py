import signal
import sys

import pytest

import ppo_mx
from helpers import TINY_FLAGS, assert_same_run, is_gone, run_process, saved_steps, started, toy, wait_until
from ppo_mx.envs.runner import EnvRunner
from ppo_mx.run_folder import checkpoints
from ppo_mx.runtime.optimizers import ShardedOptimizer

FAULTY = ["train", "discrete", *TINY_FLAGS, "--env", toy("Faulty"), "--run-dir=run"]


@pytest.mark.parametrize(
    ("fault", "flags", "message"),
    [
        ("reward", [], "Env 0 gave a NaN or infinite reward at step 80"),
        ("observation", [], "Env 0 gave a NaN or infinite observation at step 80"),
        ("raise", ["--env-workers=1"], "KeyError: 'the lab is on fire'"),
        ("exit", ["--env-workers=1"], "died with exit status 7"),
    ],
)
def test_a_faulty_env_stops_the_run_and_keeps_the_last_good_step(cli, monkeypatch, fault, flags, message):
    monkeypatch.setenv("FAULT", fault)
    outcome = cli(*FAULTY, *flags)
    assert outcome.status == 1
    assert message in outcome.err
    assert ppo_mx.load("run").step == 64


def test_the_users_own_exception_passes_through(cli, monkeypatch):
    monkeypatch.setenv("FAULT", "raise")
    with pytest.raises(KeyError, match="the lab is on fire"):
        cli(*FAULTY)
    assert saved_steps("run") == [64]


def test_wrong_input_that_shows_late_is_a_failed_run(cli, monkeypatch):
    monkeypatch.setenv("FAULT", "shape")
    assert (cli(*FAULTY).status, saved_steps("run")) == (1, [64])


def test_an_exploding_loss_keeps_finite_weights(train, tmp_path):
    with pytest.raises(ppo_mx.RunError, match="NaN or infinite"):
        train(learning_rate=ppo_mx.Schedule.piecewise([(0, 0), (32, 1e30)]))
    assert abs(ppo_mx.load(tmp_path / "run").value([[0, 0, 0, 0]])) < 1


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [(EnvRunner, "step", 25), (ShardedOptimizer, "step", 6), (checkpoints, "write_archive", 4)],
    ids=["rollout", "update", "save"],
)
def test_a_signal_leaves_a_checkpoint_as_good_as_any(cli, monkeypatch, tmp_path, number, owner, name, call):
    arguments = ["train", "discrete", *TINY_FLAGS, "--checkpoint-interval=32"]
    original, calls = getattr(owner, name), []

    def signalling(*given):
        calls.append(given)
        if len(calls) == call:
            signal.raise_signal(number)
        return original(*given)

    monkeypatch.setattr(owner, name, signalling)
    outcome = cli(*arguments, "--run-dir=my run")
    assert outcome.status == 130
    assert outcome.err.count("To resume: ppo-mx resume 'my run'") == 1
    cli(*arguments, "--run-dir=calm")
    assert_same_run(ppo_mx.resume(tmp_path / "my run"), tmp_path / "calm")


@pytest.mark.slow
def test_a_hung_env_worker_is_not_left_behind(monkeypatch, tmp_path):
    monkeypatch.setenv("FAULT", "hang")
    monkeypatch.setenv("HANG_MARKER", str(tmp_path / "hung"))
    with started(*FAULTY, "--env-workers=1") as process:
        wait_until((tmp_path / "hung").exists)
        (worker,) = process.children()
        process.terminate()
        assert process.wait(60) == 130
        assert is_gone(worker)
    assert saved_steps("run") == [64]


@pytest.mark.parametrize(("library", "package"), [("libquadmath.so.0", "libquadmath0"), ("libgomp.so.1", "libgomp1")])
def test_a_missing_system_library_names_its_package(tmp_path, library, package):
    (tmp_path / "mxnet.py").write_text(f"raise OSError('{library}: cannot open shared object file')")
    result = run_process(sys.executable, "-c", "from experiments.cli import main; main(['train', 'cartpole'])")
    assert (result.returncode, result.stderr.split()[-3:]) == (1, ["apt", "install", package])


def test_an_interrupt_in_the_first_iteration_says_that_there_is_no_run(cli, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(ShardedOptimizer, "step", interrupt)
    outcome = cli("train", "discrete", *TINY_FLAGS, "--run-dir=run")
    assert outcome.status == 130
    assert "before the first iteration ended, so there is no run to resume" in outcome.err
