"""What a run says and records at each start: the machine, the network, and what it cannot promise."""

import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from ppo_mx.arrays import OBSERVATIONS
from ppo_mx.config import Config, references
from ppo_mx.config.experiment import CODE_KEYS, Experiment, base_config
from ppo_mx.config.setting_types import to_flag
from ppo_mx.config.user_code import CHECKOUT
from ppo_mx.errors import InputError, say
from ppo_mx.parallel.hardware import core_count, cpu_flags
from ppo_mx.run.planning import RunPlan
from ppo_mx.run_folder.folder import RunFolder
from ppo_mx.run_folder.record import RunRecord, differing_names

if TYPE_CHECKING:
    from ppo_mx.algorithm.agent import Agent

PACKAGES = (
    "ale-py",
    "box2d",
    "gymnasium",
    "mujoco",
    "mxnet",
    "mxnet-cu117",
    "numpy",
    "opencv-python-headless",
    "ppo-mx",
)
FUNCTIONS_WITH_STATE = ("rollout_hook", "advantage_function", "update_function")


def describe_process() -> dict[str, Any]:
    """Return the time, the command, the commits, the versions and the machine."""
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        for distribution in metadata.distributions(name=name):
            versions[name] = distribution.version
    return {
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "command": shlex.join([Path(sys.argv[0]).name, *sys.argv[1:]]),
        "git_commit": _git_commit(CHECKOUT) if (CHECKOUT / ".git").exists() else None,
        "working_folder_git_commit": _git_commit(Path.cwd()),
        "versions": versions,
        "hardware": describe_hardware(),
    }


def describe_hardware() -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": core_count(),
        "bfloat16": "avx512_bf16" in cpu_flags(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9, 1),
    }


def _git_commit(folder: Path) -> str | None:
    """Return the commit of the checkout around a folder, with -dirty if it has been edited."""
    # Unlike `git describe --dirty`, this takes no lock that a killed run would leave in the user's checkout.
    command = ["git", "--no-optional-locks", "status", "--porcelain=2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout.splitlines()
    except (OSError, subprocess.CalledProcessError):
        return None
    commit = lines[0].removeprefix(b"# branch.oid ").decode()
    if any(not line.startswith(b"#") for line in lines):
        return f"{commit}-dirty"
    return commit


def describe_network(agent: "Agent") -> str:
    """Return the kind of network and what it reads, such as "mlp on (4,) float32, unscaled"."""
    from ppo_mx.algorithm import architecture  # It imports MXNet.

    config = agent.config
    codec = agent.spaces.observations
    convolutions = list(architecture.convolutions_by_part(config, codec).values())
    if config.network_factory:
        kind = references.display_name(config.network_factory)
    elif architecture.SMALL_CONVOLUTIONS in convolutions:
        kind = "small conv"
    elif any(convolutions):
        kind = "conv"
    else:
        kind = "mlp"
    if config.memory != "none":
        kind += f" with {config.memory}"
    elif agent.has_memory:
        kind += " with memory"

    inputs = []
    for name, shape in codec.shapes.items():
        scale = architecture.input_scale(config.observation_scale, codec, name)
        if name in agent.normalizers:
            scaling = "standardised"
        elif not architecture.uses_default_network(config):
            scaling = "as it is"
        elif scale == 1:
            scaling = "unscaled"
        else:
            scaling = f"divided by {1 / scale:g}"
        part = name.removeprefix(OBSERVATIONS).removeprefix(".")
        inputs.append(f"{part} {shape} {codec.dtypes[name]}, {scaling}".lstrip())
    return f"{kind} on {'; '.join(inputs)}"


def doubts_about_exactness(plan: RunPlan, earlier: RunRecord, start: Mapping[str, Any]) -> list[str]:
    """Return the reasons why a resumed run may differ from one left alone."""
    doubts = []
    for reason in start["fresh_episodes"]:
        doubts.append(f"Fresh episodes begin, since {reason}. Everything else continues from the checkpoint.")
    if plan.env.unknown_classes:
        doubts.append(
            f"The resume is exact only if {' and '.join(plan.env.unknown_classes)} keeps no state between episodes. "
            "A class with state_dict() and load_state_dict(state) has its state saved."
        )
    functions = [name for name in FUNCTIONS_WITH_STATE if getattr(plan.experiment.config, name)]
    if functions:
        doubts.append(
            f"The resume is exact only if all that your {' and '.join(functions)} must remember is in `state`."
        )
    new_data = earlier.differences(plan.record).get("data")
    if new_data is not None:
        names = differing_names(earlier.current_method["data"], new_data)
        doubts.append(f"{' and '.join(names)} has changed, so the run continues with other data.")
    if earlier.starts:
        last = earlier.starts[-1]
        changed = [name for name in ("precision", "threads", "workers", "versions") if last.get(name) != start[name]]
        if start["hardware"]["cpu"] not in str(last.get("hardware")):
            changed.append("CPU")
        if earlier.library.split("+")[-1] != plan.record.library:
            changed.append("library code")
        if changed:
            doubts.append(f"The resume is not bit for bit, since these have changed: {', '.join(changed)}.")
    return doubts


def announce_origin(experiment: Experiment) -> None:
    """Print the file that a command loaded, and each setting that differs from what that builds on."""
    origin = experiment.origin
    if origin is None:
        return
    base = origin.base_settings
    with suppress(InputError):  # The base may be whole only with the changes.
        base = base | Experiment(base_config(base)._validated()).to_data()  # This fills in what a run would.
    ignored = experiment.ignored_settings()
    lines = []
    for name, value in experiment.to_data().items():
        if name in CODE_KEYS:
            continue
        line = f"  {name} {_shown(value)}"
        if name not in base:
            lines.append(line)
        elif value != base[name]:
            if name in ignored:
                line = f"  {name} is ignored by the network_factory"
            lines.append(f"{line} (was {_shown(base[name])})")
    if lines:
        say("\n".join([f"Loaded {origin.path}. Changed from {origin.base}:", *lines]))
    else:
        say(f"Loaded {origin.path}. Nothing is changed from {origin.base}.")


def _shown(value: Any) -> str:
    if references.holds_unsaved(value):
        return references.display_name(to_flag(value))
    return to_flag(value)


def announce_start(experiment: Experiment, folder: RunFolder, start: Mapping[str, Any]) -> None:
    """Print a run's first lines."""
    config = experiment.config
    announce_origin(experiment)
    action = "Training"
    if start["step"]:
        action = f"Resuming at step {start['step']:,}:"
    say(
        f"{action} {start['env']}{config._suite.env_details()} in {folder.path}: {start['network']} "
        f"({config.device}, {start['precision']}, workers {start['workers']}, threads {start['threads']})"
    )
    for doubt in start["doubts"]:
        say(doubt)
    if start["changed_settings"]:
        say(f"From here on, the run has {'; '.join(start['changed_settings'])}.")


def announce_unsaved_code(experiment: Experiment) -> None:
    names = [references.display_name(reference) for reference in experiment.unsaved_references()]
    if names:
        say(
            f"The run cannot save the code of {', '.join(names)}, which is not in a file. "
            "Its policy still loads anywhere. To resume it from another process, call ppo_mx.resume(run, code=config)."
        )


def announce_protocol(trained: Config, played: Config) -> None:
    """Say which protocol an evaluation follows, or that it has left the one that the run was trained under."""
    trained_name = trained._suite.protocol_name()
    played_name = played._suite.protocol_name()
    if played_name:
        say(f"Scoring under the {played_name} protocol.")
    elif trained_name:
        say(f"This command changes a rule of the {trained_name} protocol, so its score does not carry that name.")


def announce_code(experiment: Experiment) -> None:
    """Say which of a saved run's files are about to be run, and which originals have changed since."""
    if experiment.code.files:
        say(f"Running the run's own code: {', '.join(experiment.code.files)}.")
    for path in experiment.code.changed_paths():
        say(f"{path} has changed, and the run uses its own copy. To use the changed file, add --current-code.")
