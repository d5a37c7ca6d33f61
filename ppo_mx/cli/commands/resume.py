"""ppo-mx resume"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

import ppo_mx
from ppo_mx.cli.flags import Number, parse_options
from ppo_mx.cli.presets import Presets
from ppo_mx.messages import printing_to_stderr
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
    current_code: bool = False
    """Go on with your files as they are now. The run keeps its earlier copies."""


def main(arguments: list[str], presets: Presets) -> None:
    changes: dict[str, Any] = dict(vars(parse_options(Options, "resume", arguments)))
    changes["code"] = "current" if changes.pop("current_code") else "saved"
    with printing_to_stderr():
        run_dir = ppo_mx.resume(changes.pop("run"), **changes)
    if speaks_for_job():
        print(run_dir)
