"""ppo-mx record"""

from dataclasses import dataclass
from pathlib import Path

from ppo_mx.cli.flags import Number, parse_options
from ppo_mx.cli.outputs import output_file
from ppo_mx.cli.policy_options import PlayOptions
from ppo_mx.cli.presets import Presets
from ppo_mx.extras import require_extra
from ppo_mx.messages import printing_to_stderr


@dataclass(frozen=True, kw_only=True)
class Options(PlayOptions):
    """Film a run's policy, in colour and at the env's own speed. No display is needed."""

    output: Path
    """An .mp4 or .gif file."""
    episodes: Number = "1"
    """How many to play."""


def main(arguments: list[str], presets: Presets) -> None:
    options = parse_options(Options, "record", arguments)
    require_extra("video", "record")
    from ppo_mx.cli.video import film

    with output_file(options.output, (".mp4", ".gif")) as draft, printing_to_stderr():
        saved = options.load()
        film(saved, saved.experiment(**options.changes()), draft)
