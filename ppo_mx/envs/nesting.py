"""Walking nested Dict and Tuple spaces.

A *leaf* is a part that is not nested, and its *path* is the keys that lead to it.
"""

from collections.abc import Mapping
from typing import Any

from gymnasium import Space, spaces

Path = tuple[Any, ...]


def path_name(path: Path) -> str:
    """Return a part's name, such as `camera.left`."""
    return ".".join(str(key) for key in path)


def describe_part(space: Space[Any], path: Path) -> str:
    """Return a part's space and its name, for a message."""
    if not path:
        return str(space)
    return f"{space} of the part {path_name(path)!r}"


def is_nested(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


def children(space: Any) -> dict[Any, Space[Any]]:
    """Return the direct parts of a Dict or a Tuple, by key."""
    if isinstance(space, spaces.Dict):
        return dict(space.items())
    return dict(enumerate(space))


def has_dict(space: Space[Any]) -> bool:
    """Return whether the space is a Dict, or holds one."""
    if isinstance(space, spaces.Dict):
        return True
    return is_nested(space) and any(has_dict(child) for child in children(space).values())


def leaves(space: Space[Any], path: Path = ()) -> dict[Path, Space[Any]]:
    """Return the leaves by path, in the order in which Gymnasium flattens them."""
    if not is_nested(space):
        return {path: space}
    found = {}
    for key, child in children(space).items():
        found.update(leaves(child, (*path, key)))
    return found


def nested(space: Space[Any], values: Mapping[Path, Any], path: Path = ()) -> Any:
    """Return a value of the space, given a value for each leaf."""
    if not is_nested(space):
        return values[path]
    parts = {key: nested(child, values, (*path, key)) for key, child in children(space).items()}
    if isinstance(space, spaces.Dict):
        return parts
    return tuple(parts.values())


def with_placeholders(space: Space[Any], names: tuple[str, ...], path: Path = ()) -> Space[Any]:
    """Return the space with Discrete(1) in place of the named parts, which may be of a type that cannot be saved."""
    if path_name(path) in names:
        return spaces.Discrete(1)
    if not is_nested(space) or not names:
        return space
    parts = {key: with_placeholders(child, names, (*path, key)) for key, child in children(space).items()}
    return _with_children(space, parts)


def in_order_of(model: Space[Any], space: Space[Any]) -> Space[Any]:
    """Return the space with its parts in the model's order. Both must have the same parts."""
    if not is_nested(space):
        return space
    own = children(space)
    parts = {key: in_order_of(child, own[key]) for key, child in children(model).items()}
    return _with_children(space, parts)


def _with_children(space: Space[Any], parts: dict[Any, Space[Any]]) -> Space[Any]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict(list(parts.items()))  # Given a dict, it would sort the keys.
    return spaces.Tuple(parts.values())
