"""Installing the peers in a venv of their own, and timing one from outside."""

import json
import subprocess
import venv
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.measure import Measurement, watch
from ppo_mx import Config
from ppo_mx.config.experiment import Experiment
from ppo_mx.parallel.hardware import core_count

# torch goes first, so that the peer does not pull in another build.
PEER_PACKAGES = (
    ["torch==2.13.0"],
    ["stable-baselines3==2.9.2", "sb3-contrib", "sbx-rl", "gymnasium[atari,mujoco]", "opencv-python-headless"],
    ["envpool", "rltools", "pettingzoo", "onnx", "onnxruntime"],
)
PEER_VENV = Path(".venv-peer")
PEER_VARIABLES = {"GOMP_SPINCOUNT": "300000"}  # OpenMP's own default, which importing ppo_mx has lowered
SB3 = "stable_baselines3.PPO"
SB3_ON_ENVPOOL = f"{SB3} on EnvPool"
RECURRENT = "sb3_contrib.RecurrentPPO"
MASKABLE = "sb3_contrib.MaskablePPO"
SBX = "sbx.PPO"
RLTOOLS = "RLtools"


@dataclass(frozen=True)
class Peer:
    python: Path
    agent: str
    threads: int
    vector_env: str

    def measure(self, config: Config) -> Measurement:
        """Time the work of this config. The first iteration, in which SBX compiles, counts as start-up."""
        script = "peer.py"
        if self.agent == RLTOOLS:
            script = "peer_rltools.py"
        arguments = [settings_json(config), self.agent.split()[0], str(self.threads), self.vector_env]
        command = [str(self.python), str(Path(__file__).with_name(script)), *arguments]
        began, peak, output = watch(command, PEER_VARIABLES)
        _, (warm_step, warm_time), *_, (last_step, last_time) = json.loads(output.splitlines()[-1])
        return Measurement((last_step - warm_step) / (last_time - warm_time), peak, warm_time - began)


def settings_json(config: Config) -> str:
    return json.dumps(Experiment(config).to_data())


def install_peer(folder: Path) -> Path:
    """Return the Python of the peers' venv."""
    python = folder.absolute() / "bin/python"
    if not python.exists():
        venv.create(folder, with_pip=True)
    for packages in PEER_PACKAGES:
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--quiet", *packages], check=True)
    return python


def thread_choices() -> list[int]:
    return sorted({1, max(core_count() // 2, 1), core_count()})


def median_speed(runs: list[Measurement]) -> float:
    return median(run.steps_per_second for run in runs)


def describe_ratios(ratios: list[float]) -> str:
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def speed_ratios(runs: list[Measurement], peer_runs: list[Measurement]) -> list[float]:
    """Return our speed over the peer's, in each round."""
    return [ours.steps_per_second / theirs.steps_per_second for ours, theirs in zip(runs, peer_runs, strict=True)]
