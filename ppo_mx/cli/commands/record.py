"""ppo-mx record"""

from dataclasses import dataclass
from pathlib import Path

from ppo_mx.cli.flags import Number, parse_options
from ppo_mx.cli.outputs import output_file
from ppo_mx.cli.playing import PlayOptions
from ppo_mx.extras import require_extra


@dataclass(frozen=True, kw_only=True)
class Options(PlayOptions):
    """Film a run's policy, in colour and at the env's own speed. No display is needed."""

    output: Path
    """An .mp4 or .gif file."""
    episodes: Number = "1"
    """How many to play."""


def main(arguments: list[str]) -> None:
    options = parse_options(Options, "record", arguments)
    require_extra("video", "record")
    from ppo_mx.cli.video import film

    with output_file(options.output, (".mp4", ".gif")) as draft:
        saved = options.load()
        film(saved, saved.recipe.config.eval_episodes, draft)
