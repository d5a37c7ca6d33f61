"""Timing one training process from outside."""

import importlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean

import pandas as pd
import psutil

from experiments.cli import PPO_MX
from ppo_mx import Config
from ppo_mx.analysis.formats import as_markdown
from ppo_mx.run_folder.folder import RunFolder

PHASES = ("env", "inference", "update")


@dataclass(frozen=True)
class Measurement:
    steps_per_second: float
    peak_megabytes: float
    start_up_seconds: float
    """Until the first iteration has ended."""
    phase_shares: dict[str, float] = field(default_factory=dict)


def preset_config(name: str) -> Config:
    return importlib.import_module(f"experiments.hyperparams.{name.replace('-', '_')}").config._validated()


def resident_bytes(process: psutil.Process) -> int:
    """Of a process and its children, with the libraries that they share counted once.

    The proportional set size would charge a part of those to any other process that has loaded them, such as this one.
    """
    family = [member.memory_info() for member in (process, *process.children(recursive=True))]
    return sum(member.rss - member.shared for member in family) + max(member.shared for member in family)


def watch(command: Sequence[str], environment: Mapping[str, str]) -> tuple[float, float, str]:
    """Run a command. Return when it began, its peak memory in MB, and its stdout."""
    began, peak = time.time(), 0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = psutil.Popen(command, env={**os.environ, **environment}, stdout=output, stderr=errors)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, resident_bytes(process))
            time.sleep(0.25)
        if process.returncode:
            errors.seek(0)
            sys.stderr.write(errors.read())
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        return began, peak / 1e6, output.read()


def measure(preset: str, steps: int, flags: Sequence[str] = (), **environment: str) -> Measurement:
    """Time `ppo-mx train`. The first iteration warms up, and does not count."""
    with tempfile.TemporaryDirectory() as run_dir:
        fixed = ["--run-dir", run_dir, "--total-steps", str(steps), "--log-interval", "1", "--eval-interval", "0"]
        began, peak, _ = watch([*PPO_MX, "train", preset, *fixed, *flags], environment)
        folder = RunFolder(run_dir)
        first, *rest = ({name: cell or 0.0 for name, cell in row.items()} for row in folder.metrics.rows())
        first_ended = (folder.path / "run.json").stat().st_mtime  # It is written after the first iteration.
    seconds = rest[-1]["wall_seconds"] - first["wall_seconds"]
    shares = {phase: fmean(row[f"{phase}_seconds"] for row in rest) * len(rest) / seconds for phase in PHASES}
    return Measurement(
        (rest[-1]["step"] - first["step"]) / seconds,
        peak,
        first_ended - began,
        {**shares, "rest": 1 - sum(shares.values())},
    )


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """As Markdown, ready for the docs."""
    print(as_markdown(pd.DataFrame(rows, columns=header)), end="\n\n", flush=True)
