"""The ppo-mx command."""

import importlib
import os
import select
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ppo_mx.config import references
from ppo_mx.errors import InputError, RunError, exit_status, suggest
from ppo_mx.messages import say
from ppo_mx.parallel.ranks import speaks_for_job

PPO_MX = [sys.executable, "-c", f"from {__name__} import main; main()"]
"""This command, for a child process."""

STDOUT = 1
COMMANDS = {
    "train": "PRESET_OR_FILE.py [FLAGS]  train a new run",
    "presets": "                           list the shipped presets",
    "resume": "RUN                        go on from the last checkpoint",
    "evaluate": "RUN                        score a run's policy",
    "record": "RUN --output FILE          film it, as MP4 or GIF",
    "export": "RUN --output FILE.onnx     save it for onnxruntime",
    "plot": "RUN... --output FILE       draw learning curves",
    "sweep": "PRESET_OR_FILE.py [FLAGS]  train seeds by a grid of settings",
}
USAGE = "\n".join(["usage, with --help for each:", *(f"  ppo-mx {name:9}{text}" for name, text in COMMANDS.items())])


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    references.search_also(Path.cwd())  # for `--env module:Id`, as under `python -m`
    try:
        with _allowing_the_reader_to_leave():
            _dispatch(arguments)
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


def _dispatch(arguments: list[str]) -> None:
    if not arguments:
        raise InputError(f"Name a command.\n{USAGE}")
    command = arguments[0]
    if command in ("-h", "--help", "help"):
        print(USAGE)
    elif command in COMMANDS:
        importlib.import_module(f"ppo_mx.cli.commands.{command}").main(arguments[1:])
    else:
        raise InputError(f"There is no command {command!r}.{suggest(command, COMMANDS)}\n{USAGE}")


def run_script(preset: str) -> None:
    main(["train", preset, *sys.argv[1:]])
