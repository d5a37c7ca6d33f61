"""ppo-mx evaluate"""

import json
from dataclasses import dataclass

from ppo_mx.cli.flags import parse_options
from ppo_mx.cli.policy_options import PlayOptions
from ppo_mx.cli.presets import Presets
from ppo_mx.messages import printing_to_stderr


@dataclass(frozen=True)
class Options(PlayOptions):
    """Score a run's policy on whole episodes, whose seeds training never used."""

    json: bool = False
    """Print one JSON object."""


def main(arguments: list[str], presets: Presets) -> None:
    options = parse_options(Options, "evaluate", arguments)
    changes = options.changes()
    with printing_to_stderr():
        score = options.load().evaluate(**changes)
    if options.json:
        print(json.dumps(score))
    else:
        from ppo_mx.run.evaluation import describe_score

        actions = "deterministic" if score["deterministic"] else "sampled"
        print(f"Step {score['step']:,}, {actions} actions: {describe_score(score)}")
