"""Running a job in this process, in an MPI job that it is part of, or in MPI workers that it starts."""

import dataclasses
import os
import shutil
import signal
import sysconfig
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ppo_mx.config import Config
from ppo_mx.errors import (
    STDERR,
    STDOUT,
    InputError,
    RunError,
    exit_status,
    install_hint,
    missing_modules,
    require_extra,
)
from ppo_mx.parallel.children import STOP_SIGNALS, Child, ChildDied
from ppo_mx.parallel.hardware import core_count
from ppo_mx.parallel.ranks import ALONE, LOCAL_LAUNCHER, Ranks, job_ranks, launched_ranks
from ppo_mx.run.callbacks import Callback
from ppo_mx.run.interrupts import handling_signals
from ppo_mx.run.planning import TrainingJob, plan_run
from ppo_mx.run_folder.folder import RunFolder


def launch(job: TrainingJob, callbacks: Sequence[Callback]) -> Path:
    """Train, and return the run's folder."""
    try:
        return _run_in_ranks(job, callbacks)
    except KeyboardInterrupt:
        if job.folder.holds_run:
            raise
        raise KeyboardInterrupt("Interrupted before the first iteration ended, so there is no run to resume.") from None


def _run_in_ranks(job: TrainingJob, callbacks: Sequence[Callback]) -> Path:
    if launched_ranks() > 1:
        return _run_as_rank(job, job_ranks(), callbacks)
    workers = _count_workers(job.experiment.config, callbacks)
    if workers == 1:
        return _run_as_rank(job, ALONE, callbacks)
    if callbacks:
        raise InputError(
            "Callbacks that are passed in a call cannot reach other processes. "
            "List them as `callbacks` in a hyperparameter module, or run your script under mpiexec."
        )
    return _run_in_workers(job, workers)


def _count_workers(config: Config, callbacks: Sequence[Callback]) -> int:
    """Return how many processes to train in.

    The default is two where that is possible, since two threads would leave a core idle between operators.
    """
    if launched_ranks():
        return 1
    if config.workers is not None:
        return config.workers
    if callbacks or config.threads is not None or "OMP_NUM_THREADS" in os.environ:
        return 1
    if config.device != "cpu" or config.eager or min(core_count(), config._env_count) == 1:
        return 1
    if missing_modules("mpi") or not _find_launcher():
        return 1
    return 2


def _find_launcher() -> str | None:
    return shutil.which(LOCAL_LAUNCHER, path=f"{sysconfig.get_path('scripts')}:{os.environ.get('PATH', '')}")


def _run_as_rank(job: TrainingJob, ranks: Ranks, callbacks: Sequence[Callback]) -> Path:
    from ppo_mx.run.setup import run_job  # It imports MXNet, which a process that only starts workers can spare.

    leaders_folder = RunFolder(ranks.gather(job.folder.path)[0])
    try:
        run_job(dataclasses.replace(job, folder=leaders_folder), ranks, callbacks)
    except BaseException as error:
        if not ranks.all_raised(error):  # The other ranks would wait for this one for ever.
            traceback.print_exc()
            ranks.abort(exit_status(error))
        raise
    return leaders_folder.path


def _run_in_workers(job: TrainingJob, workers: int) -> Path:
    require_extra("mpi", "workers above 1")
    launcher = _find_launcher()
    if launcher is None:
        raise InputError(f"workers above 1 needs MPICH's {LOCAL_LAUNCHER}. {install_hint('mpi')}")
    if not job.resuming:
        plan_run(job.experiment)  # It fails early on a wrong env, and finds the user's files and constants.
    # The ranks write straight to our streams, since the launcher's pipes are no terminal and break on non-ASCII text.
    streams = {stream: os.dup(stream) for stream in (STDOUT, STDERR)}
    # The launcher would kill the ranks before they had saved. So it inherits a mask that makes it deaf to signals.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        child = Child(_run_as_worker, job, streams, launcher=[launcher, "-n", str(workers)], pass_fds=streams.values())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for descriptor in streams.values():
            os.close(descriptor)
    return wait_for_training(child, job.folder, is_launcher=True)


def _run_as_worker(job: TrainingJob, streams: dict[int, int]) -> Path:
    for stream, inherited in streams.items():
        os.dup2(inherited, stream)
        os.close(inherited)
    ranks = Ranks.of_mpi_job()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    return _run_as_rank(job, ranks, ())


def wait_for_training(child: Child, folder: RunFolder, is_launcher: bool = False) -> Path:
    """Wait for a child that trains, and pass any signal on to it, or to its ranks if it is an MPI launcher."""
    was_interrupted = False

    def pass_on(number: int, frame: Any) -> None:
        nonlocal was_interrupted
        was_interrupted = True
        with suppress(psutil.Error):
            process = psutil.Process(child.process.pid)
            trainers = process.children() if is_launcher else [process]
            if not trainers:
                process.kill()
            for trainer in trainers:
                trainer.terminate()

    try:
        with handling_signals(pass_on):
            return child.result()
    except ChildDied:
        advice = ""
        if folder.holds_run:
            advice = f" To resume from the last checkpoint: {folder.resume_command}"
        if was_interrupted:
            raise KeyboardInterrupt(f"Interrupted.{advice}") from None
        raise RunError(f"A worker died.{advice}") from None
