"""Time each feature beside Stable-Baselines3, on envs that cost next to nothing: python -m benchmarks.shapes"""

import tempfile
from pathlib import Path
from typing import Any

import tyro

from benchmarks import peers
from benchmarks.limits import print_limits
from benchmarks.measure import Measurement, measure, print_table
from benchmarks.peers import Peer, median_speed
from benchmarks.timing import TRAINING_SECONDS, UNLIMITED_STEPS
from ppo_mx import Config
from ppo_mx.errors import say
from ppo_mx.run.announcement import describe_hardware

ENV_FACTORY = "benchmarks.cheap_envs:make_env"
ENV_KEYS = ("observations", "actions", "agents")
MODULE = """
from ppo_mx import Config

config = Config(**{settings!r})
times = []


def stop_when_timed(iteration):
    times.append(iteration.metrics["wall_seconds"])
    if times[-1] - times[0] >= {seconds}:
        iteration.stop()


callbacks = [stop_when_timed]
"""
ROBOTICS = {"observations": "box 48", "actions": "box 12", "num_envs": 256, "horizon": 32, "minibatch_size": 2048}
NORMALIZED = {"normalize_observations": True, "scale_rewards": True}

# What each row changes from the default settings, 16 numbers to observe and 4 actions.
SHAPES: dict[str, dict[str, Any]] = {
    "4 actions": {},
    "1,000 actions": {"actions": "discrete 1000"},
    "Masks, 10 actions": {"actions": "discrete 10", "action_masks": True},
    "Masks, 1,000 actions": {"actions": "discrete 1000", "action_masks": True},
    "MultiDiscrete actions, 3 of 5": {"actions": "multidiscrete 3 5"},
    "MultiDiscrete actions, 32 of 11": {"actions": "multidiscrete 32 11"},
    "MultiBinary actions, 8": {"actions": "multibinary 8"},
    "MultiBinary actions, 128": {"actions": "multibinary 128"},
    "Gaussian, 3 numbers": {"actions": "box 3"},
    "Gaussian, 100 numbers": {"actions": "box 100"},
    "gSDE, 3 numbers": {"actions": "box 3", "gsde_interval": 4},
    "gSDE, 17 numbers, 256x256": {"actions": "box 17", "gsde_interval": 4, "hidden_sizes": (256, 256)},
    "A vector of 2,000": {"observations": "box 2000"},
    "Normalised, 16 numbers": NORMALIZED,
    "Normalised, 400 numbers": {"observations": "box 400", **NORMALIZED},
    "Discrete observation, 16": {"observations": "discrete 16"},
    "Discrete observation, 5,000": {"observations": "discrete 5000"},
    "MultiDiscrete observation, 4 of 5": {"observations": "multidiscrete 4 5"},
    "MultiDiscrete observation, 64 of 16": {"observations": "multidiscrete 64 16"},
    "MultiBinary observation, 16": {"observations": "multibinary 16"},
    "MultiBinary observation, 1,000": {"observations": "multibinary 1000"},
    "Dict of 2 vectors": {"observations": "box 8 + box 8"},
    "Dict of 16 vectors": {"observations": "+".join(["box 32"] * 16)},
    "Dict of an image and a vector": {"observations": "image 68 68 3 + box 8", "shared_trunk": True},
    "RGB images, 36x36": {"observations": "image 36 36 3"},
    "RGB images, 64x64": {"observations": "image 64 64 3"},
    "RGB images, 132x132": {"observations": "image 132 132 3", "horizon": 32},
    "LSTM of 64": {"memory": "lstm", "memory_size": 64, "hidden_sizes": (64,)},
    "LSTM of 256": {"memory": "lstm", "memory_size": 256, "hidden_sizes": (64,)},
    "MLP, 256x256": {"hidden_sizes": (256, 256)},
    "MLP, 512x256x128, as in robotics": {"hidden_sizes": (512, 256, 128), **ROBOTICS},
    "MLP, 1024x1024 with ReLU": {"hidden_sizes": (1024, 1024), "activation": "relu"},
    "MLP, 6 layers of 64": {"hidden_sizes": (64,) * 6},
    "MLP, 8 layers of 256": {"hidden_sizes": (256,) * 8},
    "RMSProp": {"optimizer": "rmsprop"},
    "SGD, 256x256": {"optimizer": "sgd", "hidden_sizes": (256, 256)},
    "1 env, minibatches of 64": {"num_envs": 1, "horizon": 1024, "minibatch_size": 64},
    "64 envs": {"num_envs": 64, "horizon": 64, "minibatch_size": 1024},
    "1,024 envs": {"num_envs": 1024, "horizon": 16, "minibatch_size": 4096},
    "2 agents": {"agents": 2},
    "32 agents": {"agents": 32, "horizon": 32, "minibatch_size": 1024},
}


def settings_of(shape: dict[str, Any]) -> dict[str, Any]:
    """Return a row's settings, with what describes its env in `env_kwargs`."""
    settings = {name: value for name, value in shape.items() if name not in ENV_KEYS}
    settings["env_factory"] = ENV_FACTORY
    settings["env_kwargs"] = {name: value for name, value in shape.items() if name in ENV_KEYS}
    return settings


def module_of(shape: dict[str, Any], folder: Path) -> str:
    """Write a row as a hyperparameter module, and return its path."""
    module = folder / "shape.py"
    module.write_text(MODULE.format(settings=settings_of(shape), seconds=TRAINING_SECONDS))
    return str(module)


def _peer_agent(config: Config) -> str:
    if config.action_masks:
        return peers.MASKABLE
    if config.memory != "none":
        return peers.RECURRENT
    return peers.SB3


def time_shape(name: str, shape: dict[str, Any], python: Path, rounds: int) -> list[str]:
    """Return a row of the table."""
    config = Config(**settings_of(shape), total_steps=UNLIMITED_STEPS)
    # Envs this cheap gain nothing from the peer's SubprocVecEnv.
    choices = [Peer(python, _peer_agent(config), threads, "DummyVecEnv") for threads in peers.thread_choices()]
    peer_runs: dict[Peer, list[Measurement]] = {peer: [] for peer in choices}
    ours: list[Measurement] = []
    with tempfile.TemporaryDirectory() as folder:
        module = module_of(shape, Path(folder))
        for _ in range(rounds):
            for peer, runs in peer_runs.items():
                runs.append(peer.measure(config))
            ours.append(measure(module, UNLIMITED_STEPS))
    theirs = max(peer_runs.values(), key=median_speed)
    return [
        name,
        f"{median_speed(ours):,.0f}",
        f"{median_speed(theirs):,.0f}",
        peers.describe_ratios(peers.speed_ratios(ours, theirs)),
        f"{max(run.peak_megabytes for run in ours):,.0f}",
        f"{max(run.peak_megabytes for run in theirs):,.0f}",
    ]


def main(rounds: int = 3, only: tuple[str, ...] = (), limits: bool = False, peer_venv: Path = peers.PEER_VENV) -> None:
    """Print medians over the rounds. Each ratio is taken within its round, over the peer's fastest choice of threads.

    --only takes parts of the rows' names, and --limits also times the envs alone and a large matrix product.
    """
    python = peers.install_peer(peer_venv)
    print(f"{describe_hardware()}\n")
    rows = []
    for name, shape in SHAPES.items():
        if only and not any(part in name for part in only):
            continue
        rows.append(time_shape(name, shape, python, rounds))
        say(" | ".join(rows[-1]))
        if limits:
            print_limits(Config(**settings_of(shape)))
    print_table(["Work", "Steps/s", "The peer's", "Ratio (range)", "Peak MB", "The peer's MB"], rows)


if __name__ == "__main__":
    tyro.cli(main)
