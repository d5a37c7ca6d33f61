"""Locks, srun and the Slurm scripts. The mounts and Slurm's commands are stand-ins."""

import fcntl
import os
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from helpers import ROOT, TINY_FLAGS
from ppo_mx.cli.scheduler import folder_lock
from ppo_mx.parallel.children import child_environment
from ppo_mx.parallel.ranks import ALONE, job_ranks
from ppo_mx.run_folder import files
from ppo_mx.run_folder.files import has_local_locks, is_locked, locked


def test_the_lock_is_a_posix_lock_that_outlasts_another_descriptor():
    path = Path("lock")
    with locked(path, wait=False) as held:
        assert held
        with path.open("ab") as other, pytest.raises(BlockingIOError):
            fcntl.lockf(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with locked(path, wait=False) as second:
            assert second is None
        assert is_locked(path)
    assert not is_locked(path)


def test_a_child_keeps_the_lock_that_it_inherits():
    path = Path("lock")
    with locked(path, wait=False) as held:
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[held.fileno()])
    assert is_locked(path)
    child.communicate()
    assert not is_locked(path)


def mount_here(monkeypatch, fstype, options):
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="ext4", opts="rw"),
        SimpleNamespace(mountpoint=str(Path.cwd()), fstype="autofs", opts="rw"),
        SimpleNamespace(mountpoint=str(Path.cwd()), fstype=fstype, opts=options),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)


@pytest.mark.parametrize(
    ("fstype", "options", "beegfs_setting", "is_local"),
    [
        ("gpfs", "rw", 0, False),
        ("nfs4", "rw,local_lock=none", 0, False),
        ("nfs", "rw,local_lock=flock", 0, False),
        ("nfs", "rw,nolock,local_lock=all", 0, True),
        ("lustre", "rw,flock", 0, False),
        ("lustre", "rw,localflock", 0, True),
        ("beegfs", "rw", 0, True),
        ("beegfs", "rw", 1, False),
    ],
)
def test_which_mounts_keep_locks_local(monkeypatch, fstype, options, beegfs_setting, is_local):
    Path("client").mkdir()
    Path("client/config").write_text(f"tuneUseGlobalFileLocks = {beegfs_setting}\n")
    monkeypatch.setattr(files, "BEEGFS_CLIENTS", Path.cwd())
    mount_here(monkeypatch, fstype, options)
    assert has_local_locks(Path("study")) == is_local
    assert not has_local_locks(Path("/elsewhere"))


@pytest.mark.slow
@pytest.mark.parametrize("command", [["sweep", "--sweep-dir=study"], ["tune", "--study-dir=study"]])
def test_without_shared_locks_a_second_host_is_refused(cli, monkeypatch, command):
    mount_here(monkeypatch, "lustre", "localflock")
    monkeypatch.setattr(socket, "gethostname", lambda: "node1")
    for _ in range(2):
        with folder_lock(Path("study")) as held:
            assert held
    monkeypatch.setattr(socket, "gethostname", lambda: "node2")
    search = ["--search", "gamma", "0.9", "0.99"] if command[0] == "tune" else []
    outcome = cli(command[0], "discrete", *TINY_FLAGS, command[1], *search)
    assert (outcome.status, "study is used from node1" in outcome.err) == (2, True)
    assert not list(Path("study").glob("[!.]*"))


@pytest.mark.parametrize(
    "variables",
    [{"SLURM_NTASKS": "4"}, {"SLURM_STEP_NUM_TASKS": "1"}, {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"}],
    ids=["a batch script", "one task", "a shell"],
)
def test_one_process_under_slurm_may_train(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert job_ranks() is ALONE
    assert "SLURM_STEP_NUM_TASKS" not in child_environment()  # So the runs of a sweep under srun may train too.


def run_script(name, srun):
    """Run a batch script with this shell code as srun. Return its status, and the commands that it gave."""
    for command, code in {"srun": srun, "scontrol": ""}.items():
        Path(command).write_text(f'#!/bin/bash\necho {command} "$@"\n{code}\n')
        Path(command).chmod(0o755)
    variables = {"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "5", "SLURM_ARRAY_TASK_ID": "2"}
    variables["PATH"] = f"{Path.cwd()}:{os.environ['PATH']}"
    command = ["bash", ROOT / f"experiments/slurm/{name}.sbatch", "atari-fast", "--seed=1"]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)
    return result.returncode, result.stdout.splitlines()


@pytest.mark.parametrize(("name", "job"), [("train", "7"), ("sweep", "5_2")])
@pytest.mark.parametrize("status", [0, 130, 143])
def test_a_script_requeues_if_the_warning_stopped_it(name, job, status):
    warned = f"trap 'sleep 0.05; exit {status}' USR1; kill -USR1 $PPID; for i in {{1..600}}; do sleep 0.05; done"
    returned, (_, *commands) = run_script(name, warned)
    assert (returned, commands) == (status, [f"scontrol requeue {job}"] if status else [])
    returned, (_, *commands) = run_script(name, f"exit {status}")
    assert (returned, commands) == (status, [])


def test_each_task_of_the_array_trains_one_run_at_a_time():
    _, (command,) = run_script("sweep", "")
    assert command.endswith("ppo-mx sweep atari-fast --jobs 1 --seed=1")
