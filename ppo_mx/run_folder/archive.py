"""Nested dicts, lists and arrays in one safetensors file, with a format version and a checksum."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from ppo_mx.errors import InputError

FORMAT = 1
ARRAY = "$array"


class DamagedFile(InputError):
    pass


def check_format(version: Any, path: Path) -> None:
    if not isinstance(version, int):
        raise InputError(f"{path} states no format, so it is not from a ppo_mx run.")
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, and this ppo_mx reads up to format {FORMAT}. Upgrade ppo_mx.")


def _checksum(outline: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(outline.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _take_arrays(tree: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(tree, np.ndarray):
        arrays[name] = np.asarray(tree, order="C")  # safetensors stores wrong values for any other order.
        return {ARRAY: name}
    if isinstance(tree, dict):
        return {key: _take_arrays(item, f"{name}/{key}", arrays) for key, item in tree.items()}
    if isinstance(tree, list):
        return [_take_arrays(item, f"{name}/{index}", arrays) for index, item in enumerate(tree)]
    return tree


def to_bytes(tree: dict[str, Any]) -> bytes:
    arrays: dict[str, np.ndarray] = {}
    outline = json.dumps(_take_arrays({"format": FORMAT, **tree}, "", arrays))
    # One key, since safetensors writes several in a random order and equal runs should give equal files.
    return safetensors.numpy.save(arrays, metadata={"ppo_mx": f"{_checksum(outline, arrays)} {outline}"})


def read(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            checksum, _, outline = (file.metadata() or {}).get("ppo_mx", "").partition(" ")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, TypeError, ValueError) as error:
        raise DamagedFile(f"{path} is damaged or missing ({error}).") from None
    if checksum != _checksum(outline, arrays):
        raise DamagedFile(f"{path} is damaged: its checksum does not match.")
    tree = json.loads(outline, object_hook=lambda item: arrays[item[ARRAY]] if ARRAY in item else item)
    check_format(tree["format"], path)
    return tree
