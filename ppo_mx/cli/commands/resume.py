"""ppo-mx resume"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

import ppo_mx
from ppo_mx.cli.flags import Number, parse_options
from ppo_mx.parallel.ranks import speaks_for_job


@dataclass(frozen=True)
class Options:
    """Go on from a run's last whole checkpoint, and print its folder."""

    run: Positional[Path]
    """The run folder."""
    total_steps: Number = None
    """A new end. Schedules with no duration of their own stretch to it."""
    workers: Number = None
    """A new number of MPI processes."""
    threads: Number = None
    """A new number of threads for each."""


def main(arguments: list[str]) -> None:
    changes: dict[str, Any] = dict(vars(parse_options(Options, "resume", arguments)))
    run_dir = ppo_mx.resume(changes.pop("run"), **changes)
    if speaks_for_job():
        print(run_dir)
