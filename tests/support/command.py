"""ppo-mx with the tests' own presets."""

import sys
from pathlib import Path

from ppo_mx.cli import program
from ppo_mx.cli.presets import Presets

PRETRAINED = Path(__file__).parents[2] / "experiments/pretrained"
PRESETS = Presets("frozen_presets")
SHIPPED = Presets("experiments.hyperparams")
PPO_MX = [sys.executable, "-c", "import command; command.main()"]


def main(arguments=None):
    if arguments is None:
        arguments = sys.argv[1:]
    program.main(arguments, PRESETS)
