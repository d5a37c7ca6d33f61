"""Time ppo_mx and its peers in turns, on the same work: python -m benchmarks.speed"""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import tyro

from benchmarks import peers
from benchmarks.limits import print_limits
from benchmarks.measure import Measurement, measure, preset_config, print_table
from benchmarks.peers import RECURRENT, RLTOOLS, SB3, SB3_ON_ENVPOOL, SBX, Peer, median_speed
from ppo_mx.cli.parser import parse_settings
from ppo_mx.errors import say
from ppo_mx.parallel.hardware import core_count
from ppo_mx.run.announcement import describe_hardware

IDEA = str(Path(__file__).parents[1] / "experiments/ideas/dual_clip.py")
ENVPOOL = ("--vector-env=envpool",)


@dataclass(frozen=True)
class Variant:
    name: str
    flags: tuple[str, ...] = ()
    preset: str | None = None
    """One to run in place of the peer's."""
    length: int = 1
    """Times the work's steps, for a preset whose rollouts are too long for those."""


@dataclass(frozen=True)
class Work:
    preset: str
    steps: int
    variants: tuple[Variant, ...] = (Variant("default"),)
    peers: tuple[str, ...] = (SB3,)
    flags: tuple[str, ...] = ()
    """For both sides."""
    cores: int | None = None


WORKS = (
    Work(
        "breakout-standard",
        8192,
        (
            Variant("default"),
            *[Variant("float32", ("--precision=float32",))] * describe_hardware()["bfloat16"],
            Variant("one process", ("--workers=1",)),
            Variant("the breakout preset", preset="breakout", length=4),
            Variant("the atari-fast preset", preset="atari-fast", length=4),
        ),
    ),
    Work(
        "cartpole",
        30_720,
        (
            Variant("default"),
            Variant("two workers", ("--workers=2",)),
            Variant("Gymnasium's vector env", ("--vector-env=gymnasium",)),
            Variant("EnvPool", ENVPOOL),
            Variant("EnvPool, two workers", (*ENVPOOL, "--workers=2")),
        ),
        peers=(SB3, SB3_ON_ENVPOOL, SBX),
    ),
    Work(
        "continuous",
        24_576,
        (
            *(Variant("default"), Variant("two workers", ("--workers=2",))),
            *(Variant("EnvPool", ENVPOOL), Variant("EnvPool, two workers", (*ENVPOOL, "--workers=2"))),
        ),
        peers=(SB3, SB3_ON_ENVPOOL),
        flags=("--env=Hopper-v5", "--horizon=256"),
    ),
    Work(
        "pendulum",
        40_960,
        (Variant("default"), Variant("EnvPool", ENVPOOL)),
        peers=(SB3, RLTOOLS),
        # RLtools' own network, and no running statistics.
        flags=(
            "--horizon=256",
            "--minibatch-size=256",
            "--activation=relu",
            "--no-normalize-observations",
            "--no-scale-rewards",
        ),
        cores=1,
    ),
    Work(
        "discrete",
        20_480,
        (
            Variant("default"),
            Variant("a loss of one's own", preset=IDEA),
            Variant("that loss, eager", ("--eager",), IDEA),
        ),
        peers=(),
    ),
    Work("cartpole-memory", 4096, peers=(RECURRENT,)),
)


def peer_choices(python: Path, agent: str) -> list[Peer]:
    """All are timed in every round. On a noisy machine a short trial can pick a slow one, which would flatter us."""
    kinds = ["EnvPool"] if agent == SB3_ON_ENVPOOL else ["DummyVecEnv", "SubprocVecEnv"][: 1 + (core_count() > 1)]
    return [Peer(python, agent, threads, kind) for threads in peers.thread_choices() for kind in kinds]


def describe(name: str, runs: list[Measurement], by_peer: list[list[Measurement]]) -> list[str]:
    shares = [f"{median(run.phase_shares[phase] for run in runs):.0%}" for phase in runs[0].phase_shares]
    return [
        name,
        f"{median_speed(runs):,.0f}",
        *[peers.describe_ratios(peers.speed_ratios(runs, peer_runs)) for peer_runs in by_peer],
        f"{max(run.peak_megabytes for run in runs):,.0f}",
        f"{median(run.start_up_seconds for run in runs):.1f}",
        " / ".join(shares),
    ]


def main(rounds: int = 3, only: tuple[str, ...] = (), limits: bool = False, peer_venv: Path = peers.PEER_VENV) -> None:
    """Print medians over the rounds. Each ratio is taken within its round, over the peer's fastest choice.

    --only names presets, and --limits also times the envs alone and a large matrix product.
    """
    python = peers.install_peer(peer_venv)
    print(f"{describe_hardware()}\n")
    cores = sorted(os.sched_getaffinity(0))
    for work in (work for work in WORKS if work.preset in only or not only):
        os.sched_setaffinity(0, cores[: work.cores])
        peer_runs: dict[Peer, list[Measurement]] = {
            peer: [] for agent in work.peers for peer in peer_choices(python, agent)
        }
        our_runs: dict[str, list[Measurement]] = {variant.name: [] for variant in work.variants}
        config = parse_settings(preset_config(work.preset), work.flags).replace(total_steps=work.steps)
        for number in range(rounds):
            say(f"{work.preset}: round {number + 1} of {rounds}")
            for peer, runs in peer_runs.items():
                runs.append(peer.measure(config))
            for variant in work.variants:
                steps = work.steps * variant.length
                our_runs[variant.name].append(measure(variant.preset or work.preset, steps, work.flags + variant.flags))
        fastest = [
            max((runs for peer, runs in peer_runs.items() if peer.agent == agent), key=median_speed)
            for agent in work.peers
        ]
        named = {f"{peer.agent} ({peer.vector_env}, threads {peer.threads})": runs for peer, runs in peer_runs.items()}
        ratios = [f"Over {agent} (range)" for agent in work.peers]
        print_table(
            [work.preset, "Steps/s", *ratios, "Peak MB", "Start-up, s", "Env / inference / update / rest"],
            [describe(name, runs, fastest) for name, runs in (named | our_runs).items()],
        )
        if limits:
            print_limits(config)
    if not only:
        subprocess.run([sys.executable, "-m", "benchmarks.plain_gluon"], check=True)


if __name__ == "__main__":
    tyro.cli(main)
