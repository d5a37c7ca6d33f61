"""The values that a checkpoint can hold: nested containers of arrays, numbers and text. Nothing is pickled.

A tree is encoded as JSON and a dict of arrays. What JSON lacks becomes an object with one tag, so `(1, array)` is
`{"$tuple": [1, {"$array": "/1"}]}`.
"""

import hashlib
import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from ppo_mx.arrays import Arrays, Batch, Parts
from ppo_mx.errors import InputError

COLLECTION_TAGS: dict[type, str] = {tuple: "$tuple", set: "$set"}
MAPPING_TAGS: dict[type, str] = {
    dict: "$items",
    Counter: "$counter",
    OrderedDict: "$ordered",
    Batch: "$batch",
    Parts: "$parts",
}
TAGGED_TYPES = {tag: container for container, tag in (COLLECTION_TAGS | MAPPING_TAGS).items()}
DEFAULT_FACTORIES = {"int": int, "float": float, "list": list, "set": set, "dict": dict}


def encode(tree: Any, name: str = "") -> tuple[str, Arrays]:
    """Return the tree's structure as JSON, and the arrays that it names. `name` is the tree's, for messages."""
    arrays: Arrays = {}
    structure = _to_json(tree, name, arrays)
    return json.dumps(structure), arrays


def _to_json(tree: Any, path: str, arrays: Arrays) -> Any:
    """Return the tree as values of JSON, and add its arrays to `arrays` under their paths."""
    if isinstance(tree, np.ndarray | np.generic) and tree.dtype.kind in "fiub":
        if path in arrays:  # A key may contain a slash.
            path += f"#{len(arrays)}"
        arrays[path] = np.asarray(tree, order="C")  # safetensors stores wrong values for any other order.
        if isinstance(tree, np.generic):
            return {"$scalar": {"$array": path}}
        return {"$array": path}
    if tree is None or isinstance(tree, str | int | float):
        return tree

    container = type(tree)  # A subclass of a container would come back as something else, so it is refused.
    if container is list:
        return _items_to_json(tree, path, arrays)
    if container is dict and all(isinstance(key, str) and not key.startswith("$") for key in tree):
        return {key: _to_json(item, f"{path}/{key}", arrays) for key, item in tree.items()}
    if container in COLLECTION_TAGS:
        return {COLLECTION_TAGS[container]: _items_to_json(tree, path, arrays)}
    if container in MAPPING_TAGS:
        return {MAPPING_TAGS[container]: _pairs_to_json(tree, path, arrays)}
    if container is deque:
        return {"$deque": [_items_to_json(tree, path, arrays), tree.maxlen]}
    if container is defaultdict and tree.default_factory in DEFAULT_FACTORIES.values():
        return {"$defaultdict": [tree.default_factory.__name__, _pairs_to_json(tree, path, arrays)]}
    raise InputError(
        f"A checkpoint cannot hold the {container.__name__} at {path.lstrip('/')}. "
        "Use NumPy arrays, numbers, text, and lists, tuples, sets, deques and dicts of them."
    )


def _items_to_json(items: Iterable[Any], path: str, arrays: Arrays) -> list[Any]:
    return [_to_json(item, f"{path}/{index}", arrays) for index, item in enumerate(items)]


def _pairs_to_json(mapping: Any, path: str, arrays: Arrays) -> list[Any]:
    return _items_to_json([[key, item] for key, item in mapping.items()], path, arrays)


def decode(structure: str, arrays: Arrays) -> Any:
    """Return the tree that `encode` was given."""

    def from_json(item: dict[str, Any]) -> Any:
        tag = next(iter(item), "")
        if tag == "$array":
            return arrays[item[tag]]
        if tag == "$scalar":
            return item[tag][()]
        if tag == "$deque":
            items, max_length = item[tag]
            return deque(items, max_length)
        if tag == "$defaultdict":
            factory, pairs = item[tag]
            return defaultdict(DEFAULT_FACTORIES[factory], pairs)
        if tag in COLLECTION_TAGS.values():
            return TAGGED_TYPES[tag](item[tag])
        if tag in MAPPING_TAGS.values():
            return TAGGED_TYPES[tag](dict(item[tag]))
        return item

    return json.loads(structure, object_hook=from_json)


def checksum(structure: str, arrays: Arrays) -> str:
    """Return the SHA-256 of an encoded tree."""
    digest = hashlib.sha256(structure.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def copied(tree: Any, name: str = "") -> Any:
    """Return the tree as a resume would find it. Read-only arrays, such as a buffer's frames, are shared."""
    structure, arrays = encode(tree, name)
    for path, array in arrays.items():
        if _can_change(array):
            arrays[path] = array.copy()
    return decode(structure, arrays)


def _can_change(array: Any) -> bool:
    """Return whether an array can be written, itself or through the memory that it is a view of."""
    while isinstance(array, np.ndarray):
        if array.flags.writeable:
            return True
        array = array.base
    return array is not None


def same(first: Any, second: Any) -> bool:
    """Return whether two trees have the same structure and values. NaN equals NaN."""
    first_structure, first_arrays = encode(first)
    second_structure, second_arrays = encode(second)
    if first_structure != second_structure:
        return False
    for path, array in first_arrays.items():
        other = second_arrays[path]
        if array is not other and not np.array_equal(array, other, equal_nan=True):
            return False
    return True
