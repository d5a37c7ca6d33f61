import json
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest

import ppo_mx
from command import PPO_MX
from helpers import (
    ROOT,
    TINY_FLAGS,
    assert_same_run,
    column,
    is_gone,
    run_process,
    saved_steps,
    started,
    toy,
    wait_until,
)
from ppo_mx.parallel import hardware
from two_workers import ON_TWO_WORKERS

MODULE = (
    "import ppo_mx\nconfig = ppo_mx.Config(gamma={}, num_envs=2, horizon=32, total_steps=128, checkpoint_interval=1)"
)


@pytest.mark.slow
def test_two_ranks_match_one_process_and_each_other():
    script = ROOT / "tests/support/on_two_ranks.py"
    result = run_process(*ON_TWO_WORKERS, sys.executable, "-m", "mpi4py", script)
    assert result.returncode == 0, result.stderr
    assert 300 < saved_steps("run")[-1] == sum(column("run", "length", "episodes")) < 1000


@pytest.mark.slow
def test_resume_is_exact(train):
    settings = {"env": "Pendulum-v1", "num_envs": 3, "normalize_observations": True, "scale_rewards": True}
    calm = train("calm", workers=2, total_steps=144, **settings)
    assert_same_run(calm, ppo_mx.resume(train(workers=2, total_steps=48, **settings), total_steps=144))
    assert json.loads((calm / "run.json").read_text())["starts"][0]["workers"] == 2


@pytest.mark.slow
def test_a_fault_in_one_rank_is_told_once(cli, monkeypatch):
    monkeypatch.setenv("FAULT", "raise")
    # The launcher's own pipes would break on this name.
    outcome = cli("train", "discrete", *TINY_FLAGS, "--env", toy("Faulty"), "--workers=2", "--run-dir=café")
    assert (outcome.status, outcome.err.count("KeyError: 'the lab is on fire'")) == (1, 1)
    assert saved_steps("café")[-1] == 64


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number", "status"),
    [("command", signal.SIGINT, 130), ("rank", signal.SIGKILL, 1), ("command", signal.SIGKILL, -9)],
)
def test_the_job_ends_whole_and_listens_on_no_socket(tmp_path, victim, number, status):
    with started("train", "discrete", *TINY_FLAGS, "--total-steps=1e9", "--workers=2", "--run-dir=run") as process:
        wait_until(lambda: column("run", "step"))
        family = process.children(recursive=True)
        assert not [link for member in family for link in member.net_connections("all") if link.status == "LISTEN"]
        (process if victim == "command" else family[-1]).send_signal(number)
        errors = process.communicate(timeout=60)[1]
        assert process.returncode == status
        assert status < 0 or "ppo-mx resume run" in errors
        wait_until(lambda: all(map(is_gone, family)))
    assert ppo_mx.load("run").step == saved_steps("run")[-1]


@pytest.mark.slow
def test_a_schedulers_warning_to_every_process_saves_the_run():
    flags = ["--total-steps=1e9", "--workers=2", "--env-workers=1", "--log-interval=1", "--run-dir=run"]
    with started("train", "discrete", *TINY_FLAGS, *flags) as process:
        wait_until(lambda: len(column("run", "step")) > 1)
        for member in [*process.children(recursive=True), process]:
            member.send_signal(signal.SIGUSR1)
        assert process.wait(60) == 130
    assert saved_steps("run")[-1] == column("run", "step")[-1] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "spoil", "message"),
    [
        ("train idea.py", lambda: Path("other/idea.py").unlink(), "On worker 1: There is no file idea.py"),
        ("resume run", lambda: shutil.rmtree("other/run"), "On worker 1: run is not a run folder"),
        ("train idea.py", lambda: Path("other/idea.py").write_text(MODULE.format(0.5)), "worker 1 has gamma 0.5"),
        (
            "resume run --total-steps=256",
            lambda: shutil.rmtree("other/run/checkpoints/step-0000000128"),
            "worker 1 has a checkpoint at step 64, not 128",
        ),
    ],
    ids=["no module", "no run", "other module", "older checkpoint"],
)
def test_ranks_that_see_different_files_stop(cli, command, spoil, message):
    Path("own").mkdir()
    Path("own/idea.py").write_text(MODULE.format(0.9))
    cli("train", "own/idea.py", "--run-dir=own/run")
    shutil.copytree("own", "other")
    spoil()
    script = f'cd $([ "$PMI_RANK" = 0 ] && echo own || echo other) && exec {shlex.join(PPO_MX)} {command}'
    result = run_process(*ON_TWO_WORKERS, "sh", "-c", script)
    assert (result.returncode, result.stderr.count(message)) == (2, 1)


@pytest.mark.slow
def test_one_task_of_a_scheduler_starts_workers(cli, monkeypatch):
    for name, value in {"PMIX_NAMESPACE": "slurm.pmix.1.0", "PMIX_RANK": "0", "SLURM_NTASKS": "1"}.items():
        monkeypatch.setenv(name, value)
    assert cli("train", "discrete", *TINY_FLAGS, "--workers=2").status == 0


@pytest.mark.parametrize(
    ("variables", "command", "message"),
    [
        ({"PMIX_RANK": "0", "SLURM_NTASKS": "4"}, "train", "cannot join them into one job"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "train", "cannot join them into one job"),
        ({"SLURM_STEP_NUM_TASKS": "4"}, "train", "srun started 4 tasks without MPI"),
        ({"PMI_SIZE": "2"}, "sweep", "without mpiexec"),
        ({"PMI_SIZE": "1"}, "train", "workers 1"),
    ],
)
def test_other_launchers(cli, monkeypatch, variables, command, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert message in cli(command, "discrete", *TINY_FLAGS, "--workers=2").err


def test_a_containers_quotas_hold(tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    for name, text in {
        "own": "0::/job\n",
        "job/cpu.max": "50000 100000",
        "job/memory.max": "max",
        "memory.max": "1000",
    }.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "OWN_CGROUPS", tmp_path / "own")
    assert (hardware.core_count(), hardware.free_memory()) == (1, 0)
