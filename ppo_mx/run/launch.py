"""Running a job in this process, in an MPI job that it is part of, or in MPI workers that it starts."""

import dataclasses
import json
import os
import shutil
import signal
import sysconfig
import tempfile
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ppo_mx.config import Config
from ppo_mx.config.experiment import Experiment
from ppo_mx.envs.probe import probe_env
from ppo_mx.errors import InputError, LateInputError, RunError, WriteError, exit_status
from ppo_mx.extras import install_hint, missing_modules, require_extra
from ppo_mx.parallel.children import STOP_SIGNALS, python_command, start_child, tied_to_parent
from ppo_mx.parallel.hardware import core_count
from ppo_mx.parallel.ranks import ALONE, LOCAL_LAUNCHER, Ranks, job_ranks, launched_ranks
from ppo_mx.run.callbacks import Callback
from ppo_mx.run.interrupts import handling_signals
from ppo_mx.run.job import Job
from ppo_mx.run_folder.folder import RunFolder

FAULTS = {kind.__name__: kind for kind in (WriteError, LateInputError, InputError, RunError, KeyboardInterrupt)}


def launch(job: Job, callbacks: Sequence[Callback]) -> Path:
    if launched_ranks() > 1:
        return _run_as_rank(job, job_ranks(), callbacks)
    config = job.experiment.config
    workers = 1 if launched_ranks() else config.workers or (1 if callbacks else _affordable_workers(config))
    if workers == 1:
        return _run_as_rank(job, ALONE, callbacks)
    if callbacks:
        raise InputError(
            "Callbacks that are passed in a call cannot reach other processes. "
            "List them as `callbacks` in a hyperparameter module, or run your script under mpiexec."
        )
    _start_workers(job, workers)
    return job.folder.path


def _find_launcher() -> str | None:
    return shutil.which(LOCAL_LAUNCHER, path=f"{sysconfig.get_path('scripts')}:{os.environ.get('PATH', '')}")


def _affordable_workers(config: Config) -> int:
    """Two processes keep two cores busy all the time. Two threads leave one idle between operators."""
    divisible = config.device == "cpu" and not config.eager and min(core_count(), config._env_count) > 1
    threads_chosen = config.threads is not None or "OMP_NUM_THREADS" in os.environ
    return 2 if divisible and not threads_chosen and not missing_modules("mpi") and _find_launcher() else 1


def _run_as_rank(job: Job, ranks: Ranks, callbacks: Sequence[Callback]) -> Path:
    from ppo_mx.run.setup import run_job  # It imports MXNet, which a process that only starts workers can spare.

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
    with job.experiment.code.in_use():
        if not job.resuming:
            probe_env(job.experiment)  # It fails early on a wrong env, and finds the user's files.
        message = job.experiment.for_child()
    details = {"resuming": job.resuming, "quiet": job.quiet, "provenance": job.provenance}
    with tempfile.TemporaryDirectory() as mailbox:
        Path(mailbox, "experiment").write_bytes(message)
        Path(mailbox, "job.json").write_text(json.dumps([str(job.folder.path), details]))
        worker = tied_to_parent(python_command(f"from {__name__} import serve; serve({mailbox!r})"))
        interrupted = _supervise([launcher, "-n", str(workers), *worker])
        outcome = Path(mailbox, "outcome.json")
        if outcome.exists():
            kind, text = json.loads(outcome.read_text())
            if kind:
                raise FAULTS[kind](text)
            return
    advice = f" To go on from the last checkpoint: {job.folder.resume_command}" if job.folder.holds_run else ""
    raise KeyboardInterrupt(f"Interrupted.{advice}") if interrupted else RunError(f"A worker died.{advice}")


def _supervise(command: list[str]) -> bool:
    """Run the launcher, and return whether a signal came.

    The launcher would kill the ranks before they had saved. So it is deaf to signals, which go straight to them.
    """
    interrupted = False
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # A child inherits it.
    try:
        mpi = start_child(command)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    with mpi:

        def forward(number: int, frame: Any) -> None:
            nonlocal interrupted
            interrupted = True
            with suppress(psutil.Error):
                if not (ranks := psutil.Process(mpi.pid).children()):
                    mpi.kill()
                for process in ranks:
                    process.terminate()

        with handling_signals(forward):
            mpi.wait()
    return interrupted


def serve(mailbox: str) -> None:
    """The life of a worker that `_start_workers` began."""
    folder, details = json.loads(Path(mailbox, "job.json").read_text())
    ranks, outcome = Ranks.of_mpi_job(), ("", "")
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        with Experiment.from_parent(Path(mailbox, "experiment").read_bytes()) as experiment:
            _run_as_rank(Job(experiment, RunFolder(folder), **details), ranks, ())
    except (InputError, RunError, KeyboardInterrupt) as fault:
        outcome = next(name for name, kind in FAULTS.items() if isinstance(fault, kind)), str(fault)
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    if ranks.is_leader:
        Path(mailbox, "outcome.json").write_text(json.dumps(outcome))
