"""The leaves of nested Dict and Tuple spaces."""

from collections.abc import Callable
from typing import Any

from gymnasium import Space, spaces

Path = tuple[Any, ...]


def path_name(path: Path) -> str:
    return ".".join(map(str, path))


def children(space: Any) -> list[tuple[Any, Space[Any]]]:
    return list(space.items() if isinstance(space, spaces.Dict) else enumerate(space))


def is_nested(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


def has_dict(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Dict) or (is_nested(space) and any(has_dict(child) for _, child in children(space)))


def leaves(space: Space[Any], path: Path = ()) -> dict[Path, Space[Any]]:
    """In the order in which Gymnasium flattens them."""
    if not is_nested(space):
        return {path: space}
    return {inner: leaf for key, child in children(space) for inner, leaf in leaves(child, (*path, key)).items()}


def nested(space: Space[Any], value_at: Callable[[Path], Any], path: Path = ()) -> Any:
    """A value of the space, from one for each leaf."""
    if not is_nested(space):
        return value_at(path)
    values = {key: nested(child, value_at, (*path, key)) for key, child in children(space)}
    return values if isinstance(space, spaces.Dict) else tuple(values.values())


def with_placeholders(space: Space[Any], names: tuple[str, ...], path: Path = ()) -> Space[Any]:
    """The space with Discrete(1) in place of the named parts, which may be of a kind that cannot be saved."""
    if path_name(path) in names:
        return spaces.Discrete(1)
    if not is_nested(space) or not names:
        return space
    parts = [(key, with_placeholders(child, names, (*path, key))) for key, child in children(space)]
    return spaces.Dict(parts) if isinstance(space, spaces.Dict) else spaces.Tuple(part for _, part in parts)


def in_order_of(model: Space[Any], space: Space[Any]) -> Space[Any]:
    """The space with its parts in the model's order. Both must have the same parts."""
    if not is_nested(space):
        return space
    parts = [(key, in_order_of(child, dict(children(space))[key])) for key, child in children(model)]
    return spaces.Dict(parts) if isinstance(space, spaces.Dict) else spaces.Tuple(part for _, part in parts)
