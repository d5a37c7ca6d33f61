"""Checkpoints, and the archives that they are made of.

An archive is a tree of values (see `trees.py`) in one safetensors file, with a format version and a checksum.
"""

import re
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import safetensors.numpy
from safetensors import SafetensorError, safe_open

from ppo_mx import trees
from ppo_mx.errors import InputError, say
from ppo_mx.run_folder.files import sync, writing
from ppo_mx.run_folder.migrations import FORMAT, upgraded_archive

POLICY = "policy.safetensors"
TRAINING = "training.safetensors"
HEADER_KEY = "ppo_mx"
"""It holds the checksum and the tree's JSON. safetensors would write two keys in a random order, and equal runs
should give equal files."""


class DamagedFile(InputError):
    """An archive is missing or unreadable, or does not match its checksum."""


def check_format(version: Any, path: Path) -> None:
    """Refuse a file that states no format, or one from a later release."""
    if not isinstance(version, int):
        raise InputError(f"{path} states no format, so it is not from a ppo_mx run.")
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, and this ppo_mx reads up to format {FORMAT}. Upgrade ppo_mx.")


def write_archive(path: Path, tree: dict[str, Any]) -> None:
    """Write a tree straight to a file. Making its bytes first would take twice a large buffer's memory."""
    structure, arrays = trees.encode({"format": FORMAT, **tree})
    header = {HEADER_KEY: f"{trees.checksum(structure, arrays)} {structure}"}
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors lets only the owner read.
    try:
        safetensors.numpy.save_file(arrays, path, header)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(usual_mode)


def read_archive(path: Path) -> dict[str, Any]:
    """Return a file's tree, checked against its checksum and upgraded to today's format."""
    try:
        with safe_open(path, framework="numpy") as file:
            checksum, structure = _read_header(file)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, TypeError, ValueError) as error:
        raise DamagedFile(f"{path} is damaged or missing ({error}).") from None
    if checksum != trees.checksum(structure, arrays):
        raise DamagedFile(f"{path} is damaged: its checksum does not match.")
    tree = trees.decode(structure, arrays)
    check_format(tree["format"], path)
    return upgraded_archive(tree)


def stated_checksum(path: Path) -> str | None:
    """Return the start of the checksum in a file's header, which names its content, or None if it cannot be read."""
    try:
        with safe_open(path, framework="numpy") as file:
            checksum, _ = _read_header(file)
    except (SafetensorError, OSError):
        return None
    return checksum[:16]


def _read_header(file: Any) -> tuple[str, str]:
    metadata = file.metadata() or {}
    checksum, _, structure = metadata.get(HEADER_KEY, "").partition(" ")
    return checksum, structure


class Checkpoints:
    """A run's `checkpoints/` folder, which has a subfolder of archives for each saved step."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.partial = folder / ".partial"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:010d}"

    def steps(self) -> list[int]:
        """Return the saved steps, in rising order."""
        matches = [re.fullmatch(r"step-(\d{10,})", path.name) for path in self.folder.glob("step-*")]
        return sorted(int(match[1]) for match in matches if match)

    def save(self, step: int, files: dict[str, dict[str, Any]]) -> None:
        """Write an archive for each file name. The checkpoint appears whole, by one rename, or not at all."""
        if self.path(step).exists():
            return
        shutil.rmtree(self.partial, ignore_errors=True)
        with writing(self.path(step)):
            try:
                self.partial.mkdir(parents=True)
                for name, tree in files.items():
                    write_archive(self.partial / name, tree)
                    sync(self.partial / name)
                sync(self.partial)
                self.partial.rename(self.path(step))
                sync(self.folder)
            finally:
                shutil.rmtree(self.partial, ignore_errors=True)

    def prune(self, keep_latest: int, spared: Collection[int]) -> None:
        """Delete all checkpoints but the latest ones and those of the `spared` steps."""
        for step in self.steps()[:-keep_latest]:
            if step not in spared:
                with writing(self.folder):
                    # Renamed first, so that a kill never leaves half a checkpoint under a real name.
                    self.path(step).rename(self.partial)
                    shutil.rmtree(self.partial)

    def read_first_whole(self, steps: list[int], names: tuple[str, ...]) -> list[dict[str, Any]]:
        """Return the named archives from the first of `steps` in which none of them is damaged."""
        for step in steps:
            try:
                return [read_archive(self.path(step) / name) for name in names]
            except DamagedFile as error:
                if step == steps[-1]:
                    raise InputError(f"{error} There is no other checkpoint to fall back on.") from None
                say(f"{error} Falling back on another checkpoint.")
        raise InputError(f"{self.folder.parent} has no checkpoint yet.")

    def set_aside_after(self, step: int) -> None:
        """Move the later checkpoints, which are damaged, out of the resumed run's way."""
        with writing(self.folder):
            for later in self.steps():
                if later > step:
                    self.path(later).rename(tempfile.mkdtemp(prefix=f"damaged-{later}-", dir=self.folder))
