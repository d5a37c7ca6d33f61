"""The faults that ppo_mx detects and explains, and the exit status of each."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A setting, path or env is wrong. If training had begun, it is a RunError too."""


class RunError(RuntimeError):
    """The work began and could not go on."""


class LateInputError(RunError, InputError):
    """Wrong input that showed only once training had begun."""


class WriteError(RunError):
    """A file could not be written, which is no fault of the run."""


class Diverged(RunError):
    """A number that all workers share is NaN or infinite, so all of them raise this at once."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence, with its leading space, that offers the closest choice; empty if none is close."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lowercase, n=1)
    return f" Did you mean {by_lowercase[close[0]]}?" if close else ""


def exit_status(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return 130
    return 2 if isinstance(error, InputError) and not isinstance(error, RunError) else 1
