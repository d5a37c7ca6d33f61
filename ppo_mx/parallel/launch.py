"""Running a job in this process, in an MPI job that it is part of, or in MPI workers that it starts."""

import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ppo_mx.algorithm.ppo import env_count
from ppo_mx.config.experiment import Recipe
from ppo_mx.config.settings import Config
from ppo_mx.errors import InputError, RunError, exit_status
from ppo_mx.extras import install_hint, missing_modules, require_extra
from ppo_mx.parallel.hardware import child_environment, core_count
from ppo_mx.parallel.ranks import ALONE, LOCAL_LAUNCHER, Ranks, launched_by_mpi
from ppo_mx.run.callbacks import Callback
from ppo_mx.run.interrupts import handling_signals
from ppo_mx.run.job import Job, probe_spaces, run_job
from ppo_mx.run_folder.folder import RunFolder

FAULTS = {exit_status(kind()): kind for kind in (InputError, RunError, KeyboardInterrupt)}


def launch(job: Job, callbacks: Sequence[Callback]) -> Path:
    if launched_by_mpi():
        require_extra("mpi", "Training under mpiexec")
        return _run_as_rank(job, callbacks)
    workers = job.recipe.config.workers or (1 if callbacks else _affordable_workers(job.recipe.config))
    if workers == 1:
        run_job(job, ALONE, callbacks)
    elif callbacks:
        raise InputError("Callbacks cannot reach other processes. Set workers to 1, and run your script under mpiexec.")
    else:
        _start_workers(job, workers)
    return job.folder.path


def _find_launcher() -> str | None:
    return shutil.which(LOCAL_LAUNCHER, path=f"{sysconfig.get_path('scripts')}:{os.environ.get('PATH', '')}")


def _affordable_workers(config: Config) -> int:
    """Two processes keep two cores busy all the time. Two threads leave one idle between operators."""
    divisible = config.device == "cpu" and min(core_count(), env_count(config)) > 1
    threads_chosen = config.threads is not None or "OMP_NUM_THREADS" in os.environ
    return 2 if divisible and not threads_chosen and not missing_modules("mpi") and _find_launcher() else 1


def _run_as_rank(job: Job, callbacks: Sequence[Callback]) -> Path:
    ranks = Ranks.of_mpi_job()
    job = dataclasses.replace(job, folder=RunFolder(ranks.gather(job.folder.path)[0]))
    try:
        run_job(job, ranks, callbacks)
    except BaseException as fault:
        if not ranks.all_raised(fault):
            traceback.print_exc()
            ranks.abort(exit_status(fault))
        raise
    return job.folder.path


def _start_workers(job: Job, workers: int) -> None:
    require_extra("mpi", "workers above 1")
    launcher = _find_launcher()
    if launcher is None:
        raise InputError(f"workers above 1 needs MPICH's {LOCAL_LAUNCHER}. {install_hint('mpi')}")
    probe_spaces(job.recipe)  # It fails early on a wrong env, and imports the user's modules.
    recipe = job.recipe if job.resuming else job.recipe.with_local_files()
    order = {
        "recipe": recipe.for_child(),
        "files": recipe.files,
        "folder": str(job.folder.path),
        "details": {"resuming": job.resuming, "quiet": job.quiet, "provenance": job.provenance},
        "parent": os.getpid(),
    }
    with tempfile.TemporaryDirectory() as mailbox:
        Path(mailbox, "order.json").write_text(json.dumps(order))
        worker = [sys.executable, "-c", f"import {__name__} as launch; launch.serve()", mailbox]
        interrupted = _supervise([launcher, "-n", str(workers), *worker])
        outcome = Path(mailbox, "outcome.json")
        if outcome.exists():
            status, message = json.loads(outcome.read_text())
            if status:
                raise FAULTS[status](message)
            return
    advice = f" To go on from the last checkpoint: {job.folder.resume_command}" if job.folder.holds_run else ""
    raise KeyboardInterrupt(f"Interrupted.{advice}") if interrupted else RunError(f"A worker died.{advice}")


def _supervise(command: list[str]) -> bool:
    """Run the launcher, and return whether a signal came.

    Signals go straight to the ranks, as the launcher would kill them before they had saved.
    """
    interrupted = False
    with subprocess.Popen(command, env=child_environment(), stdin=subprocess.DEVNULL, start_new_session=True) as mpi:

        def forward(number: int, frame: Any) -> None:
            nonlocal interrupted
            interrupted = True
            with suppress(psutil.Error):
                for process in psutil.Process(mpi.pid).children() or [mpi]:
                    process.terminate()

        with handling_signals(forward):
            mpi.wait()
    return interrupted


def serve() -> None:
    """The life of a worker that `_start_workers` began."""
    mailbox = Path(sys.argv[1])
    order = json.loads((mailbox / "order.json").read_text())
    threading.Thread(target=_die_with, args=(psutil.Process(order["parent"]),), daemon=True).start()
    recipe = dataclasses.replace(Recipe.from_data(order["recipe"]), files=order["files"])
    outcome = (0, "")
    try:
        _run_as_rank(Job(recipe, RunFolder(order["folder"]), **order["details"]), ())
    except (InputError, RunError, KeyboardInterrupt) as fault:
        outcome = (exit_status(fault), str(fault))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if Ranks.of_mpi_job().is_leader:
        (mailbox / "outcome.json").write_text(json.dumps(outcome))


def _die_with(parent: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        while parent.status() != psutil.STATUS_ZOMBIE:  # `wait` would go on until someone reaps it.
            time.sleep(0.5)
    os._exit(1)
