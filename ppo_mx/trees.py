"""The values that a checkpoint can hold: nested containers of arrays, numbers and text."""

import hashlib
import json
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np

from ppo_mx.arrays import Arrays, Parts
from ppo_mx.errors import InputError
from ppo_mx.fields import Batch

ARRAY = "$array"
COLLECTIONS: dict[type, str] = {tuple: "$tuple", set: "$set"}
MAPPINGS: dict[type, str] = {
    dict: "$items",
    Counter: "$counter",
    OrderedDict: "$ordered",
    Batch: "$batch",
    Parts: "$parts",
}
DEFAULTS = {kind.__name__: kind for kind in (int, float, list, set, dict)}
READERS: dict[str, Any] = {
    "$scalar": lambda array: array[()],
    "$deque": lambda parts: deque(*parts),
    "$defaultdict": lambda parts: defaultdict(DEFAULTS[parts[0]], parts[1]),
    **{tag: kind for kind, tag in COLLECTIONS.items()},
    **{tag: lambda items, kind=kind: kind(dict(items)) for kind, tag in MAPPINGS.items()},
}


def _outline(tree: Any, name: str, arrays: Arrays) -> Any:
    def each(items: Any) -> list[Any]:
        return [_outline(item, f"{name}/{index}", arrays) for index, item in enumerate(items)]

    kind = type(tree)  # A subclass of a container would come back as something else.
    if isinstance(tree, np.ndarray | np.generic) and tree.dtype.kind in "fiub":
        name += f"#{len(arrays)}" if name in arrays else ""
        arrays[name] = np.asarray(tree, order="C")  # safetensors stores wrong values for any other order.
        return {ARRAY: name} if isinstance(tree, np.ndarray) else {"$scalar": {ARRAY: name}}
    if tree is None or isinstance(tree, str | int | float):
        return tree
    if kind is dict and all(isinstance(key, str) and not key.startswith("$") for key in tree):
        return {key: _outline(item, f"{name}/{key}", arrays) for key, item in tree.items()}
    if kind in MAPPINGS:
        return {MAPPINGS[kind]: each(map(list, tree.items()))}
    if kind is list or kind in COLLECTIONS:
        return each(tree) if kind is list else {COLLECTIONS[kind]: each(tree)}
    if kind is deque:
        return {"$deque": [each(tree), tree.maxlen]}
    if kind is defaultdict and tree.default_factory in DEFAULTS.values():
        return {"$defaultdict": [tree.default_factory.__name__, each(map(list, tree.items()))]}
    raise InputError(
        f"A checkpoint cannot hold the {kind.__name__} at {name.lstrip('/')}. "
        "Use NumPy arrays, numbers, text, and lists, tuples, sets, deques and dicts of them."
    )


def encode(tree: Any, name: str = "") -> tuple[str, Arrays]:
    """JSON, and the arrays that it names."""
    arrays: Arrays = {}
    return json.dumps(_outline(tree, name, arrays)), arrays


def decode(outline: str, arrays: Arrays) -> Any:
    readers = {ARRAY: arrays.__getitem__, **READERS}

    def revived(item: dict[str, Any]) -> Any:
        tag = next(iter(item), "")
        return readers[tag](item[tag]) if tag in readers else item

    return json.loads(outline, object_hook=revived)


def checksum(outline: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(outline.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _can_change(array: Any) -> bool:
    return array is not None and (not isinstance(array, np.ndarray) or array.flags.writeable or _can_change(array.base))


def copied(tree: Any, name: str = "") -> Any:
    """The tree as a resume would find it. Read-only arrays, such as a buffer's frames, are shared."""
    outline, arrays = encode(tree, name)
    return decode(outline, {key: array.copy() if _can_change(array) else array for key, array in arrays.items()})


def same(first: Any, second: Any) -> bool:
    (outline, arrays), (other_outline, others) = encode(first), encode(second)
    return outline == other_outline and all(
        array is others[name] or np.array_equal(array, others[name], equal_nan=True) for name, array in arrays.items()
    )
