"""ppo-mx train"""

from dataclasses import dataclass
from pathlib import Path

from ppo_mx.api import train_experiment
from ppo_mx.cli.flags import split_preset
from ppo_mx.cli.presets import Presets, StartOptions
from ppo_mx.messages import printing_to_stderr
from ppo_mx.parallel.ranks import speaks_for_job


@dataclass(frozen=True)
class Options(StartOptions):
    """Train a new run, and print its folder. Every setting of the preset is a flag too."""

    run_dir: Path | None = None
    """The exact run folder. By default a new one under runs/."""
    resume: bool = False
    """If --run-dir holds a run of the same settings and code, go on with it. A requeued job can repeat its line."""


def main(arguments: list[str], presets: Presets) -> None:
    options, experiment = presets.parse(Options, "train", *split_preset("train", arguments))
    with printing_to_stderr():
        run_dir = train_experiment(experiment, options.run_dir, options.resume)
    if speaks_for_job():
        print(run_dir)
