"""Time ppo_mx and Stable-Baselines3 in turns, on the same work: python -m benchmarks.speed"""

import itertools
import json
import subprocess
import venv
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import tyro

from benchmarks.measure import Measurement, measure, print_table, watch
from experiments.presets import find_recipe
from ppo_mx.messages import say
from ppo_mx.parallel.hardware import core_count
from ppo_mx.run_folder.provenance import hardware

# torch goes first, so that the peer does not pull in another build.
PEER_PACKAGES = (["torch==2.13.0"], ["stable-baselines3==2.9.2", "gymnasium[atari]", "opencv-python-headless"])
HALF_THE_CORES = max(core_count() // 2, 1)


@dataclass(frozen=True)
class Variant:
    name: str
    flags: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    preset: str | None = None
    """One to run in place of the peer's."""


@dataclass(frozen=True)
class Work:
    preset: str
    steps: int
    variants: tuple[Variant, ...]


WORKS = (
    Work(
        "breakout-standard",
        8192,
        (
            Variant("default"),
            Variant("float32", ("--precision=float32",)),
            Variant("one process", ("--workers=1",)),
            Variant(
                "one process, float32, MXNet's own engine settings",
                ("--workers=1", "--precision=float32", f"--threads={HALF_THE_CORES}"),
                {"MXNET_ENGINE_TYPE": "ThreadedEnginePerDevice", "MXNET_OMP_MAX_THREADS": str(HALF_THE_CORES)},
            ),
            Variant("the `breakout` preset, which does less work a step", preset="breakout"),
        ),
    ),
    Work("cartpole", 20_480, (Variant("default"),)),
)


@dataclass(frozen=True)
class Peer:
    python: Path
    threads: int
    vector_env: str

    def measure(self, preset: str, steps: int) -> Measurement:
        settings = json.dumps(find_recipe(preset).replace(total_steps=steps).to_data())
        script = Path(__file__).with_name("peer.py")
        began, peak, output = watch([str(self.python), str(script), settings, str(self.threads), self.vector_env], {})
        (_, first_time), (warm_step, warm_time), *_, (last_step, last_time) = json.loads(output)
        return Measurement((last_step - warm_step) / (last_time - warm_time), peak, first_time - began)


def install_peer(folder: Path) -> Path:
    python = folder.absolute() / "bin/python"
    if not python.exists():
        venv.create(folder, with_pip=True)
    for packages in PEER_PACKAGES:
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    return python


def fastest_peer(python: Path, work: Work) -> Peer:
    thread_counts = {1, HALF_THE_CORES, core_count()}
    peers = [Peer(python, *choice) for choice in itertools.product(thread_counts, ("DummyVecEnv", "SubprocVecEnv"))]
    return max(peers, key=lambda peer: peer.measure(work.preset, work.steps * 3 // 8).steps_per_second)


def describe(name: str, runs: list[Measurement], peer_runs: list[Measurement]) -> list[str]:
    ratios = [ours.steps_per_second / theirs.steps_per_second for ours, theirs in zip(runs, peer_runs, strict=True)]
    shares = [f"{median(run.phase_shares[phase] for run in runs):.0%}" for phase in runs[0].phase_shares]
    return [
        name,
        f"{median(run.steps_per_second for run in runs):,.0f}",
        f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{max(run.peak_megabytes for run in runs):,.0f}",
        f"{median(run.first_step_seconds for run in runs):.1f}",
        " / ".join(shares),
    ]


def main(rounds: int = 3, peer_venv: Path = Path(".venv-peer")) -> None:
    """Print medians over the rounds. Each ratio is taken within its round."""
    python = install_peer(peer_venv)
    print(f"{hardware()}\n")
    for work in WORKS:
        peer = fastest_peer(python, work)
        peer_runs: list[Measurement] = []
        our_runs: dict[str, list[Measurement]] = {variant.name: [] for variant in work.variants}
        for number in range(rounds):
            say(f"{work.preset}: round {number + 1} of {rounds}")
            peer_runs.append(peer.measure(work.preset, work.steps))
            for variant in work.variants:
                preset = variant.preset or work.preset
                our_runs[variant.name].append(measure(preset, work.steps, variant.flags, **variant.environment))
        sides = {f"Stable-Baselines3 ({peer.vector_env}, threads {peer.threads})": peer_runs, **our_runs}
        print_table(
            [work.preset, "Steps/s", "Ratio (range)", "Peak MB", "First step, s", "Env / inference / update / rest"],
            [describe(name, runs, peer_runs) for name, runs in sides.items()],
        )


if __name__ == "__main__":
    tyro.cli(main)
