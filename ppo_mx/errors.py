"""What ppo_mx tells its user: the errors that it explains, missing extras, and notes on stderr."""

import ctypes
import difflib
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec

STDOUT = 1
STDERR = 2

EXTRAS = {
    "envpool": ["envpool"],
    "mpi": ["mpi4py"],
    "plot": ["matplotlib", "pandas", "scipy"],
    "video": ["imageio_ffmpeg", "PIL", "pygame"],
    "tensorboard": ["tensorboardX"],
    "wandb": ["wandb"],
    "onnx": ["onnx", "onnxruntime"],
    "tune": ["optuna", "matplotlib", "pandas", "scipy"],
}
"""The modules that each extra of setup.py installs."""


class InputError(ValueError):
    """A setting, path or env is wrong. If training had begun, it is a RunError too."""


class RunError(RuntimeError):
    """The work began and could not go on."""


class LateInputError(RunError, InputError):
    """Wrong input that showed only once training had begun."""


class WriteError(RunError):
    """A file could not be written, which is not due to the run's settings."""


class Diverged(RunError):
    """A number that all workers share is NaN or infinite, so all of them raise this at once."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence, with its leading space, that offers the closest choice, if one is close."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lowercase, n=1)
    if not close:
        return ""
    return f" Did you mean {by_lowercase[close[0]]}?"


def exit_status(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return 130
    if isinstance(error, InputError) and not isinstance(error, RunError):
        return 2
    return 1


def say(message: str) -> None:
    """Print a note to stderr. Only results go to stdout."""
    print(message, file=sys.stderr, flush=True)


@contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Send what the user's code prints to stderr, also from its C libraries and child processes."""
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


def install_hint(extra: str) -> str:
    return f"In the ppo_mx checkout, run: pip install '.[{extra}]'"


def missing_modules(extra: str) -> list[str]:
    return [module for module in EXTRAS[extra] if find_spec(module) is None]


def require_extra(extra: str, purpose: str) -> None:
    """Raise InputError if an extra is not installed. `purpose` says what needs it."""
    missing = missing_modules(extra)
    if missing:
        raise InputError(f"{purpose} needs {' and '.join(missing)}. {install_hint(extra)}")
