"""Copies of one sweep share a folder while some are killed: python -m benchmarks.shared_sweep"""

import random
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import tyro

from experiments.cli import PPO_MX
from ppo_mx.run_folder.folder import RunFolder


class Outcome(NamedTuple):
    """How a shared sweep compares with one that was left alone."""

    kills: int
    identical_runs: int
    has_the_same_table: bool


def _final_files(run: Path) -> list[bytes]:
    files = RunFolder(run).policy_path("latest"), run / "episodes.csv", run / "score.json"
    return [file.read_bytes() for file in files]


def share_a_sweep(
    folder: Path, copies: int, runs: int, kills: int, steps: int, ppo_mx: Sequence[str] = PPO_MX
) -> Outcome:
    """Run the copies, and then one sweep alone. A killed copy is started again, as a scheduler would requeue it."""
    rng = random.Random(0)
    calm = folder / "calm"
    shared = folder / "shared"
    command = [*ppo_mx, "sweep", "cartpole", f"--seeds=1-{runs}", f"--total-steps={steps}", "--eval-episodes=2"]
    command += ["--eval-interval=0", "--checkpoint-interval=1000", "--log-interval=1"]

    def start(*flags: str) -> subprocess.Popen[bytes]:
        with (folder / "log").open("ab") as log:
            return subprocess.Popen([*command, *flags], stdout=log, stderr=log)

    def begun() -> int:
        return len(list(shared.glob("*/metrics.csv")))

    flags = [f"--sweep-dir={shared}", "--jobs=1"]
    killed = 0
    processes = [start(*flags) for _ in range(copies)]
    for moment in sorted(rng.randint(1, max(runs - copies, 1)) for _ in range(kills)):
        while begun() < moment and any(process.poll() is None for process in processes):
            time.sleep(0.01)
        alive = [process for process in processes if process.poll() is None]
        if alive:
            victim = rng.choice(alive)
            victim.kill()
            victim.wait()
            processes[processes.index(victim)] = start(*flags)
            killed += 1
    statuses = [process.wait() for process in processes]
    statuses.append(start(f"--sweep-dir={calm}").wait())
    if any(statuses):
        raise RuntimeError((folder / "log").read_text())
    folders = [config.parent for config in calm.glob("seed=*/config.json")]
    identical = sum(_final_files(run) == _final_files(shared / run.name) for run in folders)
    return Outcome(killed, identical, (calm / "scores.csv").read_text() == (shared / "scores.csv").read_text())


def main(copies: int = 8, runs: int = 40, kills: int = 16, steps: int = 4096) -> None:
    """Every run must end bit for bit as in a sweep that was left alone."""
    with tempfile.TemporaryDirectory() as folder:
        outcome = share_a_sweep(Path(folder), copies, runs, kills, steps)
    print(outcome)
    raise SystemExit(outcome.identical_runs < runs or not outcome.has_the_same_table)


if __name__ == "__main__":
    tyro.cli(main)
