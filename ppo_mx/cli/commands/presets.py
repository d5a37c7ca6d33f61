"""ppo-mx presets"""

import inspect
from dataclasses import dataclass
from pathlib import Path

from experiments.presets import preset_module, preset_names
from ppo_mx.analysis.curves import find_runs
from ppo_mx.cli.flags import parse_options

PRETRAINED = Path(__file__).parents[3] / "experiments/pretrained"


@dataclass(frozen=True)
class Options:
    """List the shipped presets and trained agents."""

    show: str | None = None
    """Print this preset's module, to copy and edit."""


def main(arguments: list[str]) -> None:
    options = parse_options(Options, "presets", arguments)
    if options.show:
        print(inspect.getsource(preset_module(options.show)), end="")
        return
    for name in preset_names():
        print(f"{name:19}{preset_module(name).__doc__}")
    print("\nTrained agents, for evaluate, record, plot and export:")
    for run in find_runs([PRETRAINED]):
        print(run.path)
