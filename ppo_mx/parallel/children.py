"""Calling a function in a child process that cannot outlive this one."""

import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from ppo_mx.errors import InputError, RunError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
"""Each saves a run and stops it."""
SRUN_TASKS = "SLURM_STEP_NUM_TASKS"
# A child is none of a launcher's tasks. MPICH would take these for its own launcher's, and abort or run alone.
LAUNCHER_PREFIXES = ("PMI_", "PMIX_", "OMPI_", SRUN_TASKS)
# prctl(PR_SET_PDEATHSIG, SIGKILL) holds across exec, and reaches a process that hangs.
# A parent that died before the call has left the child with another one.
TIE_TO_PARENT = (
    "import ctypes, os, sys; parent = int(sys.argv[1]) or os.getppid(); ctypes.CDLL(None).prctl(1, 9); "
    "os.getppid() == parent and os.execv(sys.argv[2], sys.argv[2:])"
)
# The working folder is taken off the head of the path, where it could hide our packages.
ENTRY_POINT = f"import sys; sys.path = list(filter(None, sys.path)); from {__name__} import main; main(*sys.argv[1:])"


class ChildDied(RunError):
    """A child process ended without a result, as when it is killed."""

    def __init__(self, status: int) -> None:
        super().__init__(f"A child process died with exit status {status}.")
        self.status = status


class Child:
    """A call of a module-level function in a new interpreter.

    The child has a session of its own, so Ctrl-C reaches only the parent, which decides what follows.
    It is killed when the thread that started it ends.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        launcher: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        """Start the call. `launcher` is a command such as mpiexec, and `options` are those of `subprocess.Popen`."""
        # Files without names leave nothing behind after a kill. The child opens them through /proc.
        self._call = tempfile.TemporaryFile()  # noqa: SIM115
        self._outcome = tempfile.TemporaryFile()  # noqa: SIM115
        cloudpickle.dump((function, arguments), self._call)
        self._call.flush()
        paths = [f"/proc/{os.getpid()}/fd/{file.fileno()}" for file in (self._call, self._outcome)]
        command = [sys.executable, "-c", ENTRY_POINT, *paths]
        if launcher:
            command = [*launcher, *_tied_to_parent(command)]
        self.process = subprocess.Popen(
            _tied_to_parent(command, os.getpid()),
            env=child_environment() | dict(variables or {}),
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            **options,
        )

    def result(self) -> Any:
        """Wait for the child, and return the function's value or raise its error. Call this only once."""
        with self._call, self._outcome:
            try:
                status = self.process.wait()
            finally:
                self.process.kill()
            message = self._outcome.read()
        if not message:
            raise ChildDied(status)
        value, error = cloudpickle.loads(message)
        if error is not None:
            raise error
        return value


def main(call_path: str, outcome_path: str) -> None:
    """Make the call of a `Child`, and write its outcome. Every child process begins here."""
    value = None
    error: BaseException | None = None
    try:
        function, arguments = cloudpickle.loads(Path(call_path).read_bytes())
        value = function(*arguments)
    except ChildDied as death:
        error = RunError(str(death))  # It is not this child that died.
    except (InputError, RunError, KeyboardInterrupt) as explained:
        error = explained
    except Exception:
        # As text, since the user's exception may not survive a pickle.
        error = RunError(f"A child process failed:\n{traceback.format_exc().rstrip()}")
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    if os.environ.get("PMI_RANK", "0") == "0":  # Under a launcher, the first rank answers for all.
        Path(outcome_path).write_bytes(cloudpickle.dumps((value, error)))


def child_environment() -> dict[str, str]:
    """Return variables under which a new interpreter finds the same modules as this one, and joins no MPI job."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_PREFIXES)}
    variables["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return variables


def _tied_to_parent(command: Sequence[str], parent: int = 0) -> list[str]:
    """Return a command that runs `command` and is killed when its parent ends."""
    return [sys.executable, "-I", "-S", "-c", TIE_TO_PARENT, str(parent), *command]
