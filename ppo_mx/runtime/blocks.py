"""What Gluon lacks for its blocks: copying one, and seeing which parameters are read."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CellType, FunctionType, MethodType
from typing import Any

from ppo_mx.runtime.engine import mx

GLUON_OBJECTS = (mx.gluon.Block, mx.gluon.Parameter, mx.gluon.ParameterDict)
GLUON_CONTAINERS = ("_children", "_reg_params", "_params", "_forward_hooks", "_forward_pre_hooks")


@contextmanager
def watching_parameters(watch: Callable[[Any], None]) -> Iterator[None]:
    """Call `watch` with each parameter that a layer is about to read, on NDArrays."""
    read = mx.gluon.Parameter.data

    def watch_and_read(parameter: Any, ctx: Any = None) -> Any:
        watch(parameter)
        return read(parameter, ctx)

    mx.gluon.Parameter.data = watch_and_read
    try:
        yield
    finally:
        mx.gluon.Parameter.data = read


def copy_block(block: Any) -> Any:
    """Return a block with layers and weights of its own, which is not hybridized. It shares all other attributes.

    `copy.deepcopy` fails on a hybridized block, and leaves a lambda calling the original's layers.
    """
    copied = _copy(block, {})
    copied.hybridize(False)
    return copied


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """Return a copy of a value that holds blocks or parameters, and any other value itself."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, GLUON_OBJECTS):
        return _copy_gluon_object(value, copies)
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _copy(value.__self__, copies))
    if not isinstance(value, list | tuple | dict | FunctionType):
        return value

    copies[id(value)] = value  # It may hold itself.
    if isinstance(value, FunctionType):
        copies[id(value)] = _copy_closure(value, copies)
    elif isinstance(value, dict):
        items = {key: _copy(item, copies) for key, item in value.items()}
        if any(items[key] is not item for key, item in value.items()):
            copies[id(value)] = type(value)(items)
    else:
        members = [_copy(member, copies) for member in value]
        if any(new is not old for new, old in zip(members, value, strict=True)):
            copies[id(value)] = type(value)(members)
    return copies[id(value)]


def _copy_gluon_object(original: Any, copies: dict[int, Any]) -> Any:
    copied = copy.copy(original)
    copies[id(original)] = copied
    attributes = vars(copied)
    for name, value in vars(original).items():
        attributes[name] = _copy(value, copies)
        if name in GLUON_CONTAINERS and attributes[name] is value:  # Even an empty one may be added to.
            attributes[name] = copy.copy(value)
    if isinstance(original, mx.gluon.Parameter) and original._data is not None:
        copied._init_impl(original._reduce(), original.list_ctx())
    return copied


def _copy_closure(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """Return a function whose enclosed variables hold the copies."""
    cells = []
    for cell in function.__closure__ or ():
        is_unbound = cell == CellType()
        if is_unbound or _copy(cell.cell_contents, copies) is cell.cell_contents:
            cells.append(cell)
        else:
            cells.append(CellType(_copy(cell.cell_contents, copies)))
    if all(new is old for new, old in zip(cells, function.__closure__ or (), strict=True)):
        return function
    copied = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
    copied.__kwdefaults__ = function.__kwdefaults__
    return copied
