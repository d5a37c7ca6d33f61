"""Time ppo_mx and its peers in turns, on the same work: python -m benchmarks.speed"""

import json
import os
import subprocess
import sys
import venv
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import tyro

from benchmarks.limits import print_limits
from benchmarks.measure import Measurement, measure, preset_config, print_table, watch
from ppo_mx.cli.parser import parse_settings
from ppo_mx.config.experiment import Experiment
from ppo_mx.errors import say
from ppo_mx.parallel.hardware import core_count
from ppo_mx.run.announcement import describe_hardware

# torch goes first, so that the peer does not pull in another build.
PEER_PACKAGES = (
    ["torch==2.13.0"],
    ["stable-baselines3==2.9.2", "sb3-contrib", "sbx-rl", "gymnasium[atari,mujoco]", "opencv-python-headless"],
    ["envpool", "rltools"],
)
SB3, SBX, RECURRENT = "stable_baselines3.PPO", "sbx.PPO", "sb3_contrib.RecurrentPPO"
SB3_ON_ENVPOOL, RLTOOLS = f"{SB3} on EnvPool", "RLtools"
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
            Variant("the breakout preset, which does less work a step", preset="breakout", length=2),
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


@dataclass(frozen=True)
class Peer:
    python: Path
    agent: str
    threads: int
    vector_env: str

    def measure(self, work: Work) -> Measurement:
        """The first iteration, in which SBX compiles, counts as start-up."""
        settings = json.dumps(
            Experiment(parse_settings(preset_config(work.preset), work.flags).replace(total_steps=work.steps)).to_data()
        )
        script = Path(__file__).with_name("peer_rltools.py" if self.agent == RLTOOLS else "peer.py")
        began, peak, output = watch(
            [str(self.python), str(script), settings, self.agent.split()[0], str(self.threads), self.vector_env],
            {"GOMP_SPINCOUNT": "300000"},  # OpenMP's own default, which importing ppo_mx has lowered
        )
        _, (warm_step, warm_time), *_, (last_step, last_time) = json.loads(output.splitlines()[-1])
        return Measurement((last_step - warm_step) / (last_time - warm_time), peak, warm_time - began)


def install_peer(folder: Path) -> Path:
    python = folder.absolute() / "bin/python"
    if not python.exists():
        venv.create(folder, with_pip=True)
    for packages in PEER_PACKAGES:
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    return python


def peer_choices(python: Path, agent: str) -> list[Peer]:
    """All are timed in every round. On a noisy machine a short trial can pick a slow one, which would flatter us."""
    kinds = ["EnvPool"] if agent == SB3_ON_ENVPOOL else ["DummyVecEnv", "SubprocVecEnv"][: 1 + (core_count() > 1)]
    thread_counts = sorted({1, max(core_count() // 2, 1), core_count()})
    return [Peer(python, agent, threads, kind) for threads in thread_counts for kind in kinds]


def median_speed(runs: list[Measurement]) -> float:
    return median(run.steps_per_second for run in runs)


def describe(name: str, runs: list[Measurement], by_peer: list[list[Measurement]]) -> list[str]:
    def ratio(peer_runs: list[Measurement]) -> str:
        ratios = [ours.steps_per_second / theirs.steps_per_second for ours, theirs in zip(runs, peer_runs, strict=True)]
        return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"

    shares = [f"{median(run.phase_shares[phase] for run in runs):.0%}" for phase in runs[0].phase_shares]
    return [
        name,
        f"{median_speed(runs):,.0f}",
        *map(ratio, by_peer),
        f"{max(run.peak_megabytes for run in runs):,.0f}",
        f"{median(run.start_up_seconds for run in runs):.1f}",
        " / ".join(shares),
    ]


def main(
    rounds: int = 3, only: tuple[str, ...] = (), limits: bool = False, peer_venv: Path = Path(".venv-peer")
) -> None:
    """Print medians over the rounds. Each ratio is taken within its round, over the peer's fastest choice.

    --only names presets, and --limits also times the envs alone and a large matrix product.
    """
    python = install_peer(peer_venv)
    print(f"{describe_hardware()}\n")
    cores = sorted(os.sched_getaffinity(0))
    for work in (work for work in WORKS if work.preset in only or not only):
        os.sched_setaffinity(0, cores[: work.cores])
        peer_runs: dict[Peer, list[Measurement]] = {
            peer: [] for agent in work.peers for peer in peer_choices(python, agent)
        }
        our_runs: dict[str, list[Measurement]] = {variant.name: [] for variant in work.variants}
        for number in range(rounds):
            say(f"{work.preset}: round {number + 1} of {rounds}")
            for peer, runs in peer_runs.items():
                runs.append(peer.measure(work))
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
            print_limits(work.preset, work.flags)
    if not only:
        subprocess.run([sys.executable, "-m", "benchmarks.plain_gluon"], check=True)


if __name__ == "__main__":
    tyro.cli(main)
