"""The commands on one run: train, resume, evaluate, record and export.

What loads MXNet is imported after the arguments are parsed, so that --help and refusals are quick.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from ppo_mx import api
from ppo_mx.cli.parser import Parser
from ppo_mx.cli.presets import Presets
from ppo_mx.cli.program import output_file
from ppo_mx.errors import InputError, printing_to_stderr, require_extra
from ppo_mx.parallel.ranks import speaks_for_job


def train(arguments: list[str], presets: Presets) -> None:
    parser = Parser("train", "Train a new run, and print its folder. Every setting of the preset is a flag too.")
    parser.add_argument(
        "--run-dir", type=Path, metavar="DIR", help="The exact run folder. By default a new one under runs/."
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="If --run-dir holds a run of the same settings and code, resume it. "
        "A requeued job can then repeat the same command.",
    )
    options, experiment = presets.parse_experiment(parser, arguments, on_every_rank=True)

    with printing_to_stderr():
        run_dir = api.train_experiment(experiment, options.run_dir, options.resume)
    if speaks_for_job():
        print(run_dir)


def resume(arguments: list[str], presets: Presets) -> None:
    parser = Parser("resume", "Resume a run from its last complete checkpoint, and print its folder.")
    parser.add_argument("run", type=Path, metavar="RUN", help="The run folder.")
    # The numbers stay text, for the config to read, so that 1e6 works.
    parser.add_argument(
        "--total-steps", metavar="N", help="A new total. Schedules with no duration of their own are stretched to it."
    )
    parser.add_argument("--workers", metavar="N", help="A new number of MPI processes.")
    parser.add_argument("--threads", metavar="N", help="A new number of threads per worker.")
    parser.add_argument(
        "--current-code",
        dest="code",
        action="store_const",
        const="current",
        default="saved",
        help="Resume with your files as they are now. The run keeps its earlier copies.",
    )
    options = parser.parse(arguments)

    with printing_to_stderr():
        run_dir = api.resume(
            options.run,
            total_steps=options.total_steps,
            workers=options.workers,
            threads=options.threads,
            code=options.code,
        )
    if speaks_for_job():
        print(run_dir)


def evaluate(arguments: list[str], presets: Presets) -> None:
    parser = Parser("evaluate", "Score a run's policy on whole episodes, whose seeds training never used.")
    _add_policy_options(parser)
    parser.add_argument("--episodes", metavar="N", help="The number of episodes. By default the run's eval_episodes.")
    _add_play_options(parser)
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    options = parser.parse(arguments)
    changes = _changed_settings(options)

    with printing_to_stderr():
        from ppo_mx.run.evaluation import describe_score

        code: api.Code = "current" if options.current_code else "saved"
        score = api.evaluate_with_changes(options.run, options.checkpoint, code, changes)
    if options.json:
        print(json.dumps(score))
    elif score["deterministic"]:
        print(f"Step {score['step']:,}, deterministic actions: {describe_score(score)}")
    else:
        print(f"Step {score['step']:,}, sampled actions: {describe_score(score)}")


def record(arguments: list[str], presets: Presets) -> None:
    parser = Parser(
        "record", "Record a video of a run's policy, in colour and at the env's frame rate. No display is needed."
    )
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="An .mp4 or .gif file.")
    _add_policy_options(parser)
    parser.add_argument("--episodes", default="1", metavar="N", help="The number of episodes. By default 1.")
    parser.add_argument(
        "--observations",
        action="store_true",
        help="Show the images that the agent sees beside the game, with a grey tile for each channel.",
    )
    _add_play_options(parser)
    options = parser.parse(arguments)
    changes = _changed_settings(options)
    require_extra("video", "record")

    with output_file(options.output, (".mp4", ".gif")) as draft, printing_to_stderr():
        from ppo_mx.cli.video import film
        from ppo_mx.run.saved import load_agent

        saved = load_agent(options.run, options.checkpoint, options.current_code)
        film(saved, saved.experiment(**changes), draft, options.observations)


def export(arguments: list[str], presets: Presets) -> None:
    parser = Parser(
        "export", "Save a run's policy as ONNX: raw observations in, the env's actions out, at any batch size."
    )
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="An .onnx file.")
    _add_policy_options(parser)
    options = parser.parse(arguments)
    require_extra("onnx", "export")

    with output_file(options.output, (".onnx",)) as draft, printing_to_stderr():
        from ppo_mx.export.check import check_export
        from ppo_mx.export.model import to_onnx
        from ppo_mx.run.saved import load_agent

        agent = load_agent(options.run, options.checkpoint).agent
        draft.write_bytes(to_onnx(agent).SerializeToString())
        check_export(draft, agent)


def _add_policy_options(parser: Parser) -> None:
    parser.add_argument(
        "run", type=Path, metavar="RUN", help="A run folder, pretrained:NAME, or one policy.safetensors."
    )
    parser.add_argument(
        "--checkpoint",
        choices=["latest", "best"],
        default="latest",
        help="The latest weights, by default, or those that scored best in the run's own evaluations.",
    )


def _add_play_options(parser: Parser) -> None:
    parser.add_argument(
        "--seed",
        metavar="N",
        help="The random seed for the episodes and the sampled actions. By default the run's seed.",
    )
    parser.add_argument(
        "--deterministic",
        action="store_true",
        help="Take the most likely action. The run's eval_deterministic decides by default.",
    )
    parser.add_argument("--sampled", action="store_true", help="Sample actions from the policy.")
    parser.add_argument(
        "--max-steps", metavar="N", help="Truncate an episode at this many steps. By default the run's eval_max_steps."
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="Change a setting for this command only, as in sticky_actions=0.25. May be repeated.",
    )
    parser.add_argument(
        "--current-code", action="store_true", help="Use your files as they are now, and not the run's copies."
    )


def _changed_settings(options: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that the options of `evaluate` or `record` change."""
    changes: dict[str, Any] = {}
    for assignment in options.set:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes NAME=VALUE, not {assignment!r}.")
        name = name.strip().replace("-", "_")
        if name == "env_kwargs" and name in changes:
            changes[name] += f",{value}"
        else:
            changes[name] = value
    if options.deterministic and options.sampled:
        raise InputError("Choose one of --deterministic and --sampled.")
    if options.episodes is not None:
        changes["eval_episodes"] = options.episodes
    if options.seed is not None:
        changes["seed"] = options.seed
    if options.deterministic or options.sampled:
        changes["eval_deterministic"] = options.deterministic
    if options.max_steps is not None:
        changes["eval_max_steps"] = options.max_steps
    return changes
