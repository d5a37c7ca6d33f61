"""What a run records about the software and the machine that made it."""

import platform
import re
import shlex
import subprocess
import sys
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from ppo_mx.parallel.hardware import core_count, cpu_flags

PACKAGES = {
    "ppo-mx",
    "mxnet",
    "mxnet-cu117",
    "numpy",
    "gymnasium",
    "ale-py",
    "opencv-python-headless",
    "mujoco",
    "box2d",
}


def _commit(folder: Path) -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def _versions() -> dict[str, str]:
    installed = {name: found.version for name in sorted(PACKAGES) for found in metadata.distributions(name=name)}
    return {"python": platform.python_version(), **installed}


def hardware() -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": core_count(),
        "bfloat16": "avx512_bf16" in cpu_flags(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9, 1),
    }


def describe_process() -> dict[str, Any]:
    checkout = Path(__file__).parents[2]
    return {
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "command": shlex.join([Path(sys.argv[0]).name, *sys.argv[1:]]),
        "git_commit": _commit(checkout) if (checkout / ".git").exists() else None,
        "working_folder_git_commit": _commit(Path.cwd()),
        "versions": _versions(),
        "hardware": hardware(),
    }
