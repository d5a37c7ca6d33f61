"""How long `runs` and `report` take on many folders: python -m benchmarks.many_runs

On 1,000 folders they may take 3 and 15 seconds, and twice the folders may take little more than twice as long.
"""

import dataclasses
import itertools
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import ppo_mx
from benchmarks.measure import print_table
from experiments.cli import PPO_MX
from experiments.hyperparams.breakout import config
from ppo_mx.run.announcement import describe_hardware
from ppo_mx.run_folder.folder import CONFIG, SCORE, RunFolder, write_json

COUNTS = (500, 1000, 2000)
LIMITS = {"runs": 3, "report": 15}  # seconds, on 1,000 folders
MOST_GROWTH = 2.5
GAMES = ("BattleZone", "DoubleDunk", "NameThisGame", "Phoenix", "Qbert")
SEEDS_PER_METHOD = 5
METRIC_ROWS = 1000


def train_template(path: Path) -> RunFolder:
    """Train and score a short Atari run, and give it as many rows of metrics as a long one has."""
    short = config.replace(total_steps=64, num_envs=2, horizon=32, workers=1, eval_interval=0, eval_max_steps=20)
    folder = RunFolder(ppo_mx.train(short, path, quiet=True))
    write_json(path / SCORE, ppo_mx.evaluate(path, episodes=1))
    header, *_, last_row = folder.metrics.path.read_text().splitlines(keepends=True)
    folder.metrics.path.write_text(header + last_row * METRIC_ROWS)
    return folder


def copy_runs(template: RunFolder, target: Path, count: int, has_many_methods: bool) -> None:
    """Make runs on five games: many methods of five seeds, or else two methods of many seeds."""
    methods = count // len(GAMES) // SEEDS_PER_METHOD if has_many_methods else 2
    seeds = count // len(GAMES) // methods
    record = template.read_record()
    settings = json.loads((template.path / CONFIG).read_text())
    score = json.loads((template.path / SCORE).read_text())
    for number, (method, game, seed) in enumerate(itertools.product(range(methods), GAMES, range(seeds))):
        copy = RunFolder(shutil.copytree(template.path, target / str(number), copy_function=os.link))
        facts = {"epochs": method + 1, "env": game, "seed": seed}
        copy.write_record(dataclasses.replace(record.with_facts(facts), source="breakout"))
        write_json(copy.path / CONFIG, settings | facts)
        write_json(copy.path / SCORE, score | {"mean_return": number * 7919 % 10_000})


def cpu_seconds(command: str, folder: Path) -> float:
    """Time a whole command, with its start-up. Other work on the machine changes CPU time least."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([*PPO_MX, command, folder], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    rows = []
    is_fast = True
    with tempfile.TemporaryDirectory() as scratch:
        template = train_template(Path(scratch, "template"))
        for shape, has_many_methods in (("many methods", True), ("many seeds", False)):
            for count in COUNTS:
                copy_runs(template, Path(scratch, shape, str(count)), count, has_many_methods)
            for command, limit in LIMITS.items():
                seconds = {count: cpu_seconds(command, Path(scratch, shape, str(count))) for count in COUNTS}
                rows.append([f"{command}, {shape}", *(f"{value:.1f}" for value in seconds.values())])
                if seconds[1000] > limit or seconds[2000] > MOST_GROWTH * seconds[1000]:
                    is_fast = False
    print(f"{describe_hardware()}\n")
    print_table(["CPU seconds", *(f"{count:,} folders" for count in COUNTS)], rows)
    if not is_fast:
        sys.exit("A command is over its limit, or grows faster than the folders.")


if __name__ == "__main__":
    main()
