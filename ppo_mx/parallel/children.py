"""Starting processes that cannot outlive this one."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
"""Each saves a run and stops it. SIGUSR1 is the usual warning of a scheduler."""
# MPICH would take these for its own launcher's, and abort or believe itself alone.
LAUNCHER_PREFIXES = ("PMI_", "PMIX_", "OMPI_")
# prctl(PR_SET_PDEATHSIG, SIGKILL) holds across exec, and reaches a process that hangs.
# A parent that died before the call has left the child with another one.
TIE_TO_PARENT = (
    "import ctypes, os, sys; parent = int(sys.argv[1]) or os.getppid(); ctypes.CDLL(None).prctl(1, 9); "
    "os.getppid() == parent and os.execv(sys.argv[2], sys.argv[2:])"
)


def python_command(program: str) -> list[str]:
    """Without the working folder at the head of its path, where it could hide our packages."""
    return [sys.executable, "-c", f"import sys; sys.path = list(filter(None, sys.path)); {program}"]


def tied_to_parent(command: Sequence[str], parent: int = 0) -> list[str]:
    return [sys.executable, "-I", "-S", "-c", TIE_TO_PARENT, str(parent), *command]


def child_environment() -> dict[str, str]:
    """Variables under which a new interpreter finds the modules that this one does, and is part of no MPI job."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_PREFIXES)}
    return {**kept, "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}


def start_child(
    command: Sequence[str], variables: Mapping[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """In a session of its own, so that Ctrl-C reaches only us, and we decide what follows."""
    tied = tied_to_parent(command, os.getpid())
    return subprocess.Popen(
        tied,
        env=child_environment() | dict(variables or {}),
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        **options,
    )
