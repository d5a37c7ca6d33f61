"""ppo-mx train"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from experiments.presets import find_recipe
from ppo_mx.api import train_recipe
from ppo_mx.cli.flags import parse_with_settings, split_preset
from ppo_mx.parallel.ranks import speaks_for_job


@dataclass(frozen=True)
class Options:
    """Train a new run, and print its folder. Every setting of the preset is a flag too."""

    run_dir: Path | None = None
    """The exact run folder. By default a new one under runs/."""


def main(arguments: list[str]) -> None:
    preset, flags = split_preset("train", arguments)
    recipe = find_recipe(preset)
    options, config = parse_with_settings(Options, recipe.config, "train PRESET_OR_FILE.py", flags)
    run_dir = train_recipe(dataclasses.replace(recipe, config=config), options.run_dir)
    if speaks_for_job():
        print(run_dir)
