"""Running a sweep's trials as ppo-mx commands, each on cores of its own."""

import os
import subprocess
import time
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from experiments.cli import PPO_MX
from ppo_mx.cli.grid import Trial
from ppo_mx.messages import say
from ppo_mx.parallel.hardware import child_environment, share_of_cores
from ppo_mx.run_folder.files import write_atomically, writing


def run_trials(trials: Sequence[Trial], train_arguments: Sequence[str], jobs: int) -> None:
    """A trial that fails is reported and left without a score. An interrupt stops them all, once they have saved."""
    waiting = deque(trials)
    lanes = [_lane(waiting, train_arguments, share_of_cores(index, jobs)) for index in range(jobs)]
    try:
        while lanes := [lane for lane in lanes if next(lane, False)]:
            time.sleep(0.05)
    finally:
        for lane in lanes:
            lane.close()


def _lane(waiting: deque[Trial], train_arguments: Sequence[str], cores: list[int]) -> Generator[bool, None, None]:
    """Take trials until none is left, and yield while one is running."""
    while waiting:
        trial = waiting.popleft()
        run = trial.folder.path.absolute()
        log = run.with_name(f"{run.name}.log")
        flags = [f"--{name}={value}" for name, value in {**trial.changes, "run_dir": run}.items()]
        say(f"{'Resuming' if trial.folder.holds_run else 'Training'} {run.name}")
        train = ["resume", str(run)] if trial.folder.holds_run else ["train", *train_arguments, *flags]
        try:
            yield from _command(train, cores, log)
            result = yield from _command(["evaluate", str(run), "--json"], cores, log)
        except subprocess.CalledProcessError as failure:
            say(f"{run.name} failed with status {failure.returncode}. See {log}")
        else:
            write_atomically(trial.score_file, result.splitlines()[-1])  # An env may have printed before it.
            say(f"{run.name} scored {trial.score():.2f}")


def _command(arguments: list[str], cores: list[int], log: Path) -> Generator[bool, None, bytes]:
    with writing(log), log.open("ab") as errors, TemporaryFile() as output:
        # In a session of its own, so that Ctrl-C reaches it once, from us.
        process = subprocess.Popen(
            [*PPO_MX, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            env=child_environment(),
            start_new_session=True,
        )
        try:
            with suppress(ProcessLookupError):
                os.sched_setaffinity(process.pid, cores)
            while process.poll() is None:
                yield True
        finally:
            process.terminate()
            process.wait()
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, arguments)
        output.seek(0)
        return output.read()
