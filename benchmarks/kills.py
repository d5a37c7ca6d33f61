"""Kill runs at random moments, resume them, and compare with runs left alone: python -m benchmarks.kills"""

import random
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from benchmarks.measure import print_table
from experiments.cli import PPO_MX
from ppo_mx.parallel.ranks import split_evenly
from ppo_mx.run_folder.checkpoints import POLICY
from ppo_mx.run_folder.folder import RunFolder

MOMENTS = ("save", "training", "save", "training", "start")
ROLLOUT = 128
ATARI = ["atari", "--sticky-actions=0.25", "--epochs=1", "--frame-height=44", "--frame-width=44", "--hidden-sizes=64"]
SCENARIOS = {
    "CartPole": ["cartpole", "--epochs=4"],
    "MuJoCo": ["continuous", "--env=Hopper-v5", "--epochs=4"],
    "Native Atari": [*ATARI, "--workers=1"],
    "Native Atari, two workers": [*ATARI, "--workers=2"],
    "Atari wrappers": [*ATARI, "--backend=wrappers", "--workers=1"],
}


@dataclass
class Outcome:
    kills: int = 0
    kills_in_saves: int = 0
    identical: bool = False


def _kill_at(moment: str, step: int, process: subprocess.Popen[bytes], folder: RunFolder, rng: random.Random) -> None:
    def wait_for(condition: Callable[[], bool], pause: float) -> None:
        while process.poll() is None and not condition():
            time.sleep(pause)

    if moment == "start":
        time.sleep(rng.uniform(0, 2))
    else:
        began = time.time()
        # Until the run has rewound its log, the rows there are those of the last try.
        wait_for(lambda: folder.metrics.path.exists() and folder.metrics.path.stat().st_mtime > began, 0.01)
        wait_for(lambda: any((row["step"] or 0) >= step for row in folder.metrics.rows()), 0.005)
        if moment == "save":
            wait_for(folder.checkpoints.partial.exists, 0.0001)
        else:
            time.sleep(rng.uniform(0, 0.03))
    process.kill()


def _fingerprint(folder: RunFolder) -> tuple[bytes, bytes, list[float | None]]:
    policy = folder.checkpoints.path(folder.checkpoints.steps()[-1]) / POLICY
    return policy.read_bytes(), folder.episodes.path.read_bytes(), [row["loss"] for row in folder.metrics.rows()]


def disturb(scenario: str, kills: int, scratch: Path, seed: int = 0, ppo_mx: Sequence[str] = PPO_MX) -> Outcome:
    rng, last_kill = random.Random(seed), ROLLOUT * 3 * kills
    calm, disturbed = RunFolder(scratch / "calm"), RunFolder(scratch / "disturbed")
    train = [*ppo_mx, "train", *SCENARIOS[scenario], "--num-envs=4", f"--horizon={ROLLOUT // 4}", "--eval-interval=0"]
    train += [f"--total-steps={last_kill + 12 * ROLLOUT}", "--log-interval=1", f"--checkpoint-interval={2 * ROLLOUT}"]

    def next_command() -> list[str]:
        resume = [*ppo_mx, "resume", str(disturbed.path)]
        return resume if disturbed.holds_run else [*train, f"--run-dir={disturbed.path}"]

    subprocess.run([*train, f"--run-dir={calm.path}"], check=True, capture_output=True)
    outcome = Outcome()
    for number, step in enumerate(sorted(rng.sample(range(last_kill), kills))):
        moment = MOMENTS[number % len(MOMENTS)]
        with subprocess.Popen(next_command(), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
            _kill_at(moment, step, process, disturbed, rng)
            errors = process.communicate()[1].decode()
        if process.returncode > 0:
            raise RuntimeError(f"The run failed before it was killed:\n{errors}")
        outcome.kills += process.returncode < 0
        outcome.kills_in_saves += moment == "save" and disturbed.checkpoints.partial.exists()
    subprocess.run(next_command(), check=True, capture_output=True)
    outcome.identical = _fingerprint(calm) == _fingerprint(disturbed)
    return outcome


def main(kills: int = 200, seed: int = 0) -> None:
    """Exit with status 1 unless the weights, episode logs and losses are all equal, bit for bit."""
    outcomes = {}
    for scenario, share in zip(SCENARIOS, split_evenly(kills, len(SCENARIOS)), strict=True):
        with tempfile.TemporaryDirectory() as scratch:
            outcomes[scenario] = disturb(scenario, len(share), Path(scratch), seed)
    rows = [[scenario, *map(str, vars(outcome).values())] for scenario, outcome in outcomes.items()]
    print_table(["Run", "Kills", "Of those, inside a save", "Identical"], rows)
    raise SystemExit(not all(outcome.identical for outcome in outcomes.values()))


if __name__ == "__main__":
    tyro.cli(main)
