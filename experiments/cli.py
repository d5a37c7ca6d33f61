"""The entry point of the ppo-mx command. It hands the presets to `ppo_mx.cli`."""

import sys

PPO_MX = [sys.executable, "-c", f"from {__name__} import main; main()"]
"""This command, for a child process."""


def main(arguments: list[str] | None = None) -> None:
    """Run ppo-mx with these arguments, by default the process's own."""
    if arguments is None:
        arguments = sys.argv[1:]
    try:
        from ppo_mx.cli import program  # Imported here, so that an early Ctrl-C gets one line too.
        from ppo_mx.cli.presets import Presets

        program.main(arguments, Presets("experiments.hyperparams"))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise SystemExit(130) from None


def run_script(preset: str) -> None:
    """Train this preset, with the process's arguments as flags."""
    main(["train", preset, *sys.argv[1:]])
