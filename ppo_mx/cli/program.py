"""From the arguments to a command, and from its faults to an exit status."""

import importlib
import os
import select
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ppo_mx.cli.presets import Presets
from ppo_mx.config.user_code import search_also
from ppo_mx.errors import InputError, RunError, exit_status, suggest
from ppo_mx.messages import STDOUT, say
from ppo_mx.parallel.ranks import speaks_for_job
from ppo_mx.run.interrupts import handling_signals

COMMANDS = {
    "train": "PRESET_OR_FILE.py [FLAGS]  train a new run, also from a RUN's settings and code",
    "presets": "                           list the shipped presets",
    "resume": "RUN                        go on from the last checkpoint",
    "evaluate": "RUN                        score a run's policy",
    "record": "RUN --output FILE          film it, as MP4 or GIF",
    "export": "RUN --output FILE.onnx     save it for onnxruntime",
    "plot": "RUN... --output FILE       draw learning curves",
    "sweep": "PRESET_OR_FILE.py [FLAGS]  train seeds by a grid of settings",
    "tune": "PRESET_OR_FILE.py [FLAGS]  search for better settings",
    "report": "RUN...                     compare methods over envs and seeds",
}
USAGE = "\n".join(["usage, with --help for each:", *(f"  ppo-mx {name:9}{text}" for name, text in COMMANDS.items())])


def main(arguments: list[str], presets: Presets) -> None:
    search_also(Path.cwd())  # for `--env module:Id`, as under `python -m`
    with explaining_errors():
        _dispatch(arguments, presets)


@contextmanager
def explaining_errors() -> Iterator[None]:
    try:
        with handling_signals(signal.default_int_handler), _allowing_the_reader_to_leave():
            yield
    except (InputError, RunError, KeyboardInterrupt) as fault:
        # Any other fault lies in the user's code or in ours, and keeps its traceback.
        if speaks_for_job():
            say((str(fault) or "Interrupted.") if isinstance(fault, KeyboardInterrupt) else f"error: {fault}")
        raise SystemExit(exit_status(fault)) from None


@contextmanager
def _allowing_the_reader_to_leave() -> Iterator[None]:
    """End quietly under `| head`. SIGPIPE's default action would also kill a run whose env worker has died."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        stdout = select.poll()
        stdout.register(STDOUT, select.POLLERR)
        if not stdout.poll(0):
            raise  # some other pipe broke
        os.dup2(os.open(os.devnull, os.O_WRONLY), STDOUT)  # Python flushes once more as it exits
        raise SystemExit(128 + signal.SIGPIPE) from None


def _dispatch(arguments: list[str], presets: Presets) -> None:
    if not arguments:
        raise InputError(f"Name a command.\n{USAGE}")
    command = arguments[0]
    if command in ("-h", "--help", "help"):
        print(USAGE)
    elif command in COMMANDS:
        importlib.import_module(f"ppo_mx.cli.commands.{command}").main(arguments[1:], presets)
    else:
        raise InputError(f"There is no command {command!r}.{suggest(command, COMMANDS)}\n{USAGE}")
