"""Nested dicts, lists and arrays in one safetensors file, with a format version and a checksum."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.numpy
from safetensors import SafetensorError, safe_open

from ppo_mx import trees
from ppo_mx.errors import InputError
from ppo_mx.run_folder.migrations import upgraded_archive

FORMAT = 3


class DamagedFile(InputError):
    pass


def check_format(version: Any, path: Path) -> None:
    if not isinstance(version, int):
        raise InputError(f"{path} states no format, so it is not from a ppo_mx run.")
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, and this ppo_mx reads up to format {FORMAT}. Upgrade ppo_mx.")


def write(path: Path, tree: dict[str, Any]) -> None:
    """Straight to the file, as its bytes would take twice a large buffer's memory."""
    outline, arrays = trees.encode({"format": FORMAT, **tree})
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors lets only the owner read.
    try:
        # One key, since safetensors writes several in a random order and equal runs should give equal files.
        safetensors.numpy.save_file(arrays, path, {"ppo_mx": f"{trees.checksum(outline, arrays)} {outline}"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(usual_mode)


def stated_checksum(path: Path) -> str | None:
    """The start of the checksum in a file's header, which names its content."""
    with suppress(SafetensorError, OSError), safe_open(path, framework="numpy") as file:
        return (file.metadata() or {}).get("ppo_mx", "")[:16]
    return None


def read(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            checksum, _, outline = (file.metadata() or {}).get("ppo_mx", "").partition(" ")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, TypeError, ValueError) as error:
        raise DamagedFile(f"{path} is damaged or missing ({error}).") from None
    if checksum != trees.checksum(outline, arrays):
        raise DamagedFile(f"{path} is damaged: its checksum does not match.")
    tree = trees.decode(outline, arrays)
    check_format(tree["format"], path)
    return upgraded_archive(tree)
