"""The entry point of the ppo-mx command. It hands the presets to `ppo_mx.cli`."""

import sys
from pathlib import Path

PPO_MX = [sys.executable, "-c", f"from {__name__} import main; main()"]
"""This command, for a child process."""


def main(arguments: list[str] | None = None) -> None:
    try:
        from ppo_mx.cli import program  # Imported here, so that an early Ctrl-C gets one line too.
        from ppo_mx.cli.presets import Presets

        presets = Presets("experiments.hyperparams", Path(__file__).with_name("pretrained"))
        program.main(sys.argv[1:] if arguments is None else arguments, presets)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise SystemExit(130) from None


def run_script(preset: str) -> None:
    main(["train", preset, *sys.argv[1:]])
