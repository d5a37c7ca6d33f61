"""The program around the commands: choosing one, its exit status, and the files that it writes."""

import os
import pkgutil
import select
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from ppo_mx.cli.presets import Presets
from ppo_mx.config.user_code import search_also
from ppo_mx.errors import STDOUT, InputError, RunError, exit_status, say, suggest
from ppo_mx.parallel.ranks import speaks_for_job
from ppo_mx.run.interrupts import handling_signals
from ppo_mx.run_folder.files import writing


class Command(NamedTuple):
    function: str
    """A function of the arguments and the presets, in ppo_mx.cli. It is imported only to be run."""
    arguments: str
    summary: str


COMMANDS = {
    "train": Command("one_run:train", "PRESET_OR_FILE.py [FLAGS]", "train a new run, or repeat a saved RUN"),
    "presets": Command("presets:list_presets", "", "list the shipped presets and agents"),
    "resume": Command("one_run:resume", "RUN", "continue from the last checkpoint"),
    "evaluate": Command("one_run:evaluate", "RUN", "score a run's policy"),
    "record": Command("one_run:record", "RUN --output FILE", "record a video, as MP4 or GIF"),
    "export": Command("one_run:export", "RUN --output FILE.onnx", "save a policy as ONNX"),
    "runs": Command("report:runs", "[PATH...]", "list runs, with their status"),
    "plot": Command("report:plot", "RUN... --output FILE", "draw learning curves"),
    "sweep": Command("sweep:sweep", "PRESET_OR_FILE.py [FLAGS]", "train a grid of settings and seeds"),
    "tune": Command("tune:tune", "PRESET_OR_FILE.py [FLAGS]", "search for better settings"),
    "report": Command("report:report", "RUN...", "compare methods over envs and seeds"),
}


def main(arguments: list[str], presets: Presets) -> None:
    """Run the command that the first argument names."""
    search_also(Path.cwd())  # for `--env module:Id`, as under `python -m`
    with explaining_errors():
        if not arguments:
            raise InputError(f"Name a command.\n{_usage()}")
        name = arguments[0]
        if name in ("-h", "--help", "help"):
            print(_usage())
            return
        if name == "--version":
            print(f"ppo-mx {_version()}")
            return
        if name not in COMMANDS:
            raise InputError(f"There is no command {name!r}.{suggest(name, COMMANDS)}\n{_usage()}")
        function = pkgutil.resolve_name(f"ppo_mx.cli.{COMMANDS[name].function}")
        function(arguments[1:], presets)


def _usage() -> str:
    lines = ["usage, with --help for each:"]
    for name, command in COMMANDS.items():
        lines.append(f"  ppo-mx {name:9}{command.arguments:27}{command.summary}")
    lines.append("  ppo-mx --version")
    lines.append("A RUN is a run folder, or a shipped agent such as pretrained:breakout.")
    return "\n".join(lines)


def _version() -> str:
    try:
        return metadata.version("ppo-mx")
    except metadata.PackageNotFoundError:
        return "(not installed)"


@contextmanager
def explaining_errors() -> Iterator[None]:
    """Turn our own errors and an interrupt into one line and an exit status. Any other error keeps its traceback."""
    try:
        with handling_signals(signal.default_int_handler), _allowing_the_reader_to_leave():
            yield
    except (InputError, RunError) as error:
        if speaks_for_job():
            say(f"error: {error}")
        raise SystemExit(exit_status(error)) from None
    except KeyboardInterrupt as interrupt:
        if speaks_for_job():
            say(str(interrupt) or "Interrupted.")
        raise SystemExit(exit_status(interrupt)) from None


@contextmanager
def _allowing_the_reader_to_leave() -> Iterator[None]:
    """End quietly under `| head`. SIGPIPE's default action would also kill a run whose env worker has died."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        if not _is_stdout_broken():
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), STDOUT)  # Python flushes once more as it exits.
        raise SystemExit(128 + signal.SIGPIPE) from None


def _is_stdout_broken() -> bool:
    poller = select.poll()
    poller.register(STDOUT, select.POLLERR)
    return bool(poller.poll(0))


@contextmanager
def output_file(path: Path, suffixes: Sequence[str]) -> Iterator[Path]:
    """Yield a draft to write. It replaces `path` only once it is whole, and the path is then printed."""
    path = path.expanduser()
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"--output must name a {' or '.join(suffixes)} file, not {path}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        drafts = tempfile.TemporaryDirectory(prefix=".draft-", dir=path.parent.absolute())
    except OSError as error:
        raise InputError(f"Cannot write to {path.parent}: {error.strerror}.") from None
    with drafts as folder, writing(path):
        draft = Path(folder, f"draft{path.suffix.lower()}")
        yield draft
        draft.replace(path)
    print(path)
