"""Nested dicts, lists and arrays in one safetensors file, with a format version and a checksum."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from ppo_mx.errors import InputError

FORMAT = 2
ARRAY = "$array"
READERS: dict[str, Any] = {"$scalar": lambda array: array[()], "$tuple": tuple, "$set": set, "$items": dict}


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


def _outline(tree: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """The tree as JSON can hold it. Its arrays go into `arrays`."""

    def each(items: Any) -> list[Any]:
        return [_outline(item, f"{name}/{index}", arrays) for index, item in enumerate(items)]

    if isinstance(tree, np.ndarray | np.generic) and tree.dtype.kind in "fiub":
        name += f"#{len(arrays)}" if name in arrays else ""
        arrays[name] = np.asarray(tree, order="C")  # safetensors stores wrong values for any other order.
        return {ARRAY: name} if isinstance(tree, np.ndarray) else {"$scalar": {ARRAY: name}}
    if isinstance(tree, dict):
        if all(isinstance(key, str) and not key.startswith("$") for key in tree):
            return {key: _outline(item, f"{name}/{key}", arrays) for key, item in tree.items()}
        return {"$items": each(map(list, tree.items()))}
    if isinstance(tree, list | tuple | set):
        return each(tree) if isinstance(tree, list) else {"$tuple" if isinstance(tree, tuple) else "$set": each(tree)}
    if tree is None or isinstance(tree, str | int | float):
        return tree
    raise InputError(
        f"A checkpoint cannot hold the {type(tree).__name__} at {name.lstrip('/')}. "
        "Use NumPy arrays, numbers, text, and lists, tuples, sets and dicts of them."
    )


def to_bytes(tree: dict[str, Any]) -> bytes:
    arrays: dict[str, np.ndarray] = {}
    outline = json.dumps(_outline({"format": FORMAT, **tree}, "", arrays))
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
    readers = {ARRAY: arrays.__getitem__, **READERS}

    def revived(item: dict[str, Any]) -> Any:
        tag = next(iter(item), "")
        return readers[tag](item[tag]) if tag in readers else item

    tree = json.loads(outline, object_hook=revived)
    check_format(tree["format"], path)
    return tree
