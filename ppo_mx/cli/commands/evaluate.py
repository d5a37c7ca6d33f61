"""ppo-mx evaluate"""

import json
from dataclasses import dataclass

from threadpoolctl import threadpool_limits

from ppo_mx.cli.flags import parse_options
from ppo_mx.cli.playing import PlayOptions
from ppo_mx.run.evaluation import evaluate
from ppo_mx.run.resources import choose_threads
from ppo_mx.seeds import Stream


@dataclass(frozen=True)
class Options(PlayOptions):
    """Score a run's policy on whole episodes, whose seeds training never used."""

    json: bool = False
    """Print one JSON object."""


def main(arguments: list[str]) -> None:
    options = parse_options(Options, "evaluate", arguments)
    saved = options.load()
    config = saved.recipe.config
    with threadpool_limits({"openmp": choose_threads(config, saved.agent.spaces.observations)}):
        evaluation = evaluate(saved.agent, saved.recipe, Stream.FINAL_EVALUATION)
    if options.json:
        played = {"step": saved.step, "seed": config.seed, "deterministic": config.eval_deterministic}
        print(
            json.dumps(
                {
                    **evaluation.summary(),
                    **played,
                    "returns": evaluation.returns,
                    "lengths": evaluation.lengths,
                }
            )
        )
    else:
        actions = "deterministic" if config.eval_deterministic else "sampled"
        print(f"Step {saved.step:,}, {actions} actions: {evaluation}")
