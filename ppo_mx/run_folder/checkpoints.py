"""The `checkpoints/` folder: one subfolder for each saved step."""

import re
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ppo_mx.errors import InputError
from ppo_mx.messages import say
from ppo_mx.run_folder import archive
from ppo_mx.run_folder.files import sync, writing

POLICY = "policy.safetensors"
TRAINING = "training.safetensors"


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.partial = folder / ".partial"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:010d}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{10,})", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def save(self, step: int, files: dict[str, dict[str, Any]]) -> None:
        """The checkpoint appears whole, by one rename, or not at all."""
        if self.path(step).exists():
            return
        shutil.rmtree(self.partial, ignore_errors=True)
        with writing(self.path(step)):
            try:
                self.partial.mkdir(parents=True)
                for name, tree in files.items():
                    archive.write(self.partial / name, tree)
                    sync(self.partial / name)
                sync(self.partial)
                self.partial.rename(self.path(step))
                sync(self.folder)
            finally:
                shutil.rmtree(self.partial, ignore_errors=True)

    def prune(self, keep_latest: int, spared: Collection[int]) -> None:
        for step in self.steps()[:-keep_latest]:
            if step not in spared:
                with writing(self.folder):
                    # Renamed first, so that a kill never leaves half a checkpoint under a real name.
                    shutil.rmtree(self.path(step).rename(self.partial))

    def read_first_whole(self, steps: list[int], names: tuple[str, ...]) -> list[dict[str, Any]]:
        """The named files of the first of `steps` in which all of them are undamaged."""
        for step in steps:
            try:
                return [archive.read(self.path(step) / name) for name in names]
            except archive.DamagedFile as damage:
                if step == steps[-1]:
                    raise InputError(f"{damage} There is no other checkpoint to fall back on.") from None
                say(f"{damage} Falling back on another checkpoint.")
        raise InputError(f"{self.folder.parent} has no checkpoint yet.")

    def set_aside_after(self, step: int) -> None:
        """Keep the later, damaged checkpoints out of the resumed run's way."""
        with writing(self.folder):
            for later in self.steps():
                if later > step:
                    self.path(later).rename(tempfile.mkdtemp(prefix=f"damaged-{later}-", dir=self.folder))
