"""Notes for the person at the terminal. Only results go to stdout."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

STDOUT, STDERR = 1, 2


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def printing_to_stderr() -> Iterator[None]:
    """For a command while it runs the user's code, whose C libraries and child processes may print too."""
    sys.stdout.flush()
    results = os.dup(STDOUT)
    os.dup2(STDERR, STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(results, STDOUT)
        os.close(results)
