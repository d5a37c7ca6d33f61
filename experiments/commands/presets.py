"""ppo-mx presets"""

import inspect
from dataclasses import dataclass

from experiments.flags import parse_options
from experiments.presets import preset_module, preset_names


@dataclass(frozen=True)
class Options:
    """List the shipped presets."""

    show: str | None = None
    """Print this preset's module, to copy and edit."""


def main(arguments: list[str]) -> None:
    options = parse_options(Options, "presets", arguments)
    if options.show:
        print(inspect.getsource(preset_module(options.show)), end="")
        return
    for name in preset_names():
        print(f"{name:19}{preset_module(name).__doc__}")
