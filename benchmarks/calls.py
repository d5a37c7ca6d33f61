"""Time what users call besides training, beside Stable-Baselines3: python -m benchmarks.calls"""

import contextlib
import functools
import io
import itertools
import json
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import tyro

import ppo_mx
from benchmarks import peers
from benchmarks.measure import PHASES, measure, print_table, watch
from benchmarks.shapes import SHAPES, module_of, settings_of
from benchmarks.timing import BATCHES, EPISODES, seconds_of
from experiments import cli
from ppo_mx.run_folder.folder import RunFolder

NETWORKS = {"Small MLP": SHAPES["4 actions"], "CNN": {"observations": "image 84 84 3", "horizon": 32}}
ITERATIONS = 6
Seconds = dict[str, float]


def _checkpoint_seconds(run: Path) -> float:
    """Return the time between two iterations, in which each wrote a row of metrics and a checkpoint."""
    gaps = []
    for before, row in itertools.pairwise(RunFolder(run).metrics.rows()):
        numbers = {name: cell or 0.0 for name, cell in row.items()}
        working = sum(numbers[f"{phase}_seconds"] for phase in PHASES)
        gaps.append(numbers["wall_seconds"] - (before["wall_seconds"] or 0.0) - working)
    return median(gaps)


def time_ours(shape: dict[str, object], config: ppo_mx.Config, folder: Path) -> Seconds:
    run = ppo_mx.train(
        config.replace(log_interval=1, checkpoint_interval=1, eval_interval=0), folder / "run", quiet=True
    )
    seconds = {"checkpoint": _checkpoint_seconds(run)}
    policy = ppo_mx.load(run)
    for size in BATCHES:
        observations = np.array([policy.observation_space.sample() for _ in range(size)])
        seconds[f"act on {size}"] = seconds_of(functools.partial(policy.act, observations))
    seconds["load"] = seconds_of(lambda: ppo_mx.load(run))
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        seconds["evaluate"] = seconds_of(lambda: ppo_mx.evaluate(run, episodes=EPISODES))
        seconds["export"] = seconds_of(lambda: cli.main(["export", str(run), f"--output={folder}/ours.onnx"]))
    seconds["start-up"] = measure(module_of(shape, folder), config.total_steps).start_up_seconds
    return seconds


def time_peer(python: Path, config: ppo_mx.Config, folder: Path) -> Seconds:
    """Return each call's time with the peer's best number of threads."""
    script = Path(__file__).with_name("peer_calls.py")
    choices = []
    for threads in peers.thread_choices():
        command = [str(python), str(script), peers.settings_json(config), str(threads), str(folder)]
        _, _, output = watch(command, peers.PEER_VARIABLES)
        seconds = json.loads(output.splitlines()[-1])
        seconds["start-up"] = peers.Peer(python, peers.SB3, threads, "DummyVecEnv").measure(config).start_up_seconds
        choices.append(seconds)
    return {call: min(seconds[call] for seconds in choices) for call in choices[0]}


def main(rounds: int = 3, peer_venv: Path = peers.PEER_VENV) -> None:
    """Print medians over the rounds. Each ratio is the peer's time over ours, within its round."""
    python = peers.install_peer(peer_venv)
    rows = []
    for network, shape in NETWORKS.items():
        config = ppo_mx.Config(**settings_of(shape))
        config = config.replace(total_steps=ITERATIONS * config.num_envs * config.horizon)
        ours = []
        theirs = []
        for _ in range(rounds):
            with tempfile.TemporaryDirectory() as folder:
                theirs.append(time_peer(python, config, Path(folder)))
                ours.append(time_ours(shape, config, Path(folder)))
        for call in ours[0]:
            milliseconds = [f"{1000 * median(seconds[call] for seconds in side):,.3f}" for side in (ours, theirs)]
            ratios = [peer[call] / own[call] for own, peer in zip(ours, theirs, strict=True)]
            rows.append([network, call, *milliseconds, peers.describe_ratios(ratios)])
    print_table(["Network", "Call", "Ours, ms", "The peer's", "Ratio (range)"], rows)


if __name__ == "__main__":
    tyro.cli(main)
