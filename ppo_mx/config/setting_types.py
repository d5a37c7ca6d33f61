"""The kinds of value that a setting holds, and how each is read from Python, a flag or JSON."""

import ast
import dataclasses
import functools
import itertools
import json
import os
import re
import types
import typing
from collections import abc
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, ConfigDict, Field, PlainValidator, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from ppo_mx.config.references import is_reference
from ppo_mx.config.schedules import Schedule, Shape
from ppo_mx.errors import InputError

FINITE = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)
OPTIMIZERS = ("adam", "rmsprop", "sgd", "soap")
DISTRIBUTIONS = ("gaussian", "beta")
TUPLE = "$tuple"
COLUMN_NAME = r"\w[\w ./-]*"  # The first character keeps a spreadsheet from reading a formula.


def _read_number(value: Any) -> Any:
    """Let a whole number be typed as 1e6 or 1,000,000."""
    if not isinstance(value, str) or value.isdecimal():
        return value
    try:
        return float(re.sub(r"(?<=\d),(?=\d{3}\b)", "", value))
    except ValueError:
        raise ValueError("expected a whole number, such as 1000000 or 1e6") from None


def _read_list(value: Any) -> Any:
    if isinstance(value, str):
        return [] if value.lower() == "none" else re.findall(r"[^\s,:()\[\]]+", value)
    return [value] if isinstance(value, int | float) else value


def _read_code(value: Any) -> Any:
    if callable(value) or (isinstance(value, str) and is_reference(value)):
        return value
    raise ValueError("expected a function, a class or a 'module:attribute' reference")


def _read_name_or_code(names: tuple[str, ...], value: Any) -> Any:
    if isinstance(value, str) and not is_reference(value):
        if value.lower() not in names:
            raise ValueError(f"expected {', '.join(names)} or a 'module:attribute' reference")
        return value.lower()
    return _read_code(value)


def _read_wrappers(value: Any) -> tuple[Any, ...]:
    if isinstance(value, str):
        value = (
            [] if value.lower() == "none" else re.findall(r"<\w+>\S*?#\w+|[^\s,()\[\]]+(?:\(.*?\)(?=[\s,]|$))?", value)
        )

    def with_module(item: Any) -> Any:
        match = isinstance(item, str) and re.fullmatch(r"(?:([\w.]+)\.)?(\w+(?:\(.*\))?)", item)
        return f"{match[1] or 'gymnasium.wrappers'}:{match[2]}" if match else item

    return tuple(_read_code(with_module(item)) for item in (value if isinstance(value, list | tuple) else [value]))


def _read_literal(text: str) -> Any:
    words = {"true": True, "false": False, "none": None, "null": None}
    for read in (lambda text: words[text.lower()], json.loads, ast.literal_eval):
        with suppress(KeyError, ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return read(text.strip())
    return text.strip()


def _storable(value: Any) -> Any:
    """A copy that JSON can hold. Tuples stay tuples, since an env may compare with one."""
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        if value.keys() == {TUPLE} and isinstance(value[TUPLE], list):
            return tuple(_storable(value[TUPLE]))
        return {key: _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_storable(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if value is None or isinstance(value, str | int | float | np.generic | os.PathLike):
        return _native(os.fspath(value) if isinstance(value, os.PathLike) else value)
    raise ValueError(f"a run cannot save {value!r}. Pass it to the env in an env_factory")


def _read_keywords(value: Any) -> dict[str, Any]:
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        pieces = [] if value.lower() in ("", "none") else re.split(r"[\s,]+(?=[A-Za-z_]\w*=)", value.strip())
        if not all(re.match(r"[A-Za-z_]\w*=", piece) for piece in pieces):
            raise ValueError("expected NAME=VALUE pairs, as in is_slippery=false,map_name=8x8")
        value = {name: _read_literal(text) for name, _, text in (piece.partition("=") for piece in pieces)}
    elif isinstance(value, str):
        value = _read_literal(value)
    if not isinstance(value, abc.Mapping) or TUPLE in value:
        raise ValueError("expected a dict")
    return _storable(dict(value))


Count = Annotated[int, Field(ge=1), BeforeValidator(_read_number)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(_read_number)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Sizes = Annotated[tuple[Count, ...], BeforeValidator(_read_list)]
Margins = Annotated[tuple[CountOrZero, ...], Field(min_length=4, max_length=4), BeforeValidator(_read_list)]
Names = Annotated[tuple[Annotated[str, Field(pattern=f"^{COLUMN_NAME}$")], ...], BeforeValidator(_read_list)]
Location = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]
Factory = Annotated[Callable[..., Any] | str, PlainValidator(_read_code)]
Optimizer = Annotated[Callable[..., Any] | str, PlainValidator(functools.partial(_read_name_or_code, OPTIMIZERS))]
Distribution = Annotated[Callable[..., Any] | str, PlainValidator(functools.partial(_read_name_or_code, DISTRIBUTIONS))]
Wrappers = Annotated[abc.Sequence[Callable[..., Any] | str], PlainValidator(_read_wrappers)]
Keywords = Annotated[dict[str, Any], PlainValidator(_read_keywords)]


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind) if dataclasses.is_dataclass(kind) else TypeAdapter(kind, config=FINITE)


def _parse_schedule(parts: Any) -> Any:
    usage = "expected a number, or a schedule as START,END[,STEPS][,SHAPE] or VALUE@STEP,VALUE@STEP,..."
    if not isinstance(parts, list | tuple) or not parts:
        raise ValueError(usage)
    if all(isinstance(part, str) and part.count("@") == 1 for part in parts):
        points = [part.split("@") for part in parts]
        return Schedule.piecewise((_adapter(CountOrZero).validate_python(step), value) for value, step in points)
    has_shape = len(parts) > 2 and isinstance(parts[-1], str) and parts[-1].isalpha()
    numbers = parts[: len(parts) - has_shape]
    if len(numbers) > 3:
        raise ValueError(usage)
    shape: Any = parts[-1].lower() if has_shape else "linear"
    return numbers[0] if len(numbers) == 1 else dataclasses.replace(Schedule(*numbers), shape=shape)


def _read_schedule(level: Any, value: Any) -> Schedule | float:
    def read(kind: Any, part: Any) -> Any:
        return _adapter(kind).validate_python(_native(part))

    given = value if isinstance(value, Schedule) else _parse_schedule(_read_list(value))
    if not isinstance(given, Schedule):
        return read(level, given)
    corners = tuple((read(Count, step), read(level, height)) for step, height in given.corners)
    start, end, duration = read(level, given.start), read(level, given.end), read(Count | None, given.duration)
    schedule = Schedule(start, end, duration, read(Shape, given.shape), corners)
    steps = [step for step, _ in schedule._points()]
    if corners and (
        duration is None or schedule.shape != "linear" or any(a >= b for a, b in itertools.pairwise(steps))
    ):
        raise ValueError("a piecewise schedule is linear, and its steps must rise")
    if schedule.shape == "exponential" and min(start, end) <= 0:
        raise ValueError("an exponential schedule must start and end above 0")
    return schedule


Scheduled = Annotated[Schedule | float, PlainValidator(functools.partial(_read_schedule, NonNegative))]
ScheduledFraction = Annotated[Schedule | float, PlainValidator(functools.partial(_read_schedule, Fraction))]
ScheduledNumber = Annotated[Schedule | float, PlainValidator(functools.partial(_read_schedule, float))]


def _alternatives(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else (kind,)


def _readable(hint: Any) -> Any:
    """A subclass's plain annotation, made to read flags and JSON as our own kinds do."""
    options = _alternatives(hint)
    bare = [option for option in options if option is not type(None)]
    kind: Any
    if Schedule in options:
        kind = ScheduledNumber
    elif bare == [int]:
        kind = Annotated[int, BeforeValidator(_read_number)]
    elif len(bare) == 1 and (typing.get_origin(bare[0]) or bare[0]) in (tuple, list, set, frozenset, abc.Sequence):
        kind = Annotated[bare[0], BeforeValidator(_read_list)]
    else:
        return hint
    return kind if len(bare) == len(options) else kind | None


def _field_types(config_class: type) -> dict[str, Any]:
    hints = typing.get_type_hints(config_class, include_extras=True)
    return {field.name: _readable(hints[field.name]) for field in dataclasses.fields(config_class)}


field_types: Callable[[type], dict[str, Any]] = functools.cache(_field_types)


def admits(kind: Any, wanted: Any) -> bool:
    """Whether a setting of this kind can be a `wanted`, or hold one."""
    return wanted in (kind, typing.get_origin(kind)) or any(admits(part, wanted) for part in typing.get_args(kind))


def _scheduled_settings(config_class: type) -> list[str]:
    return [name for name, kind in field_types(config_class).items() if admits(kind, Schedule)]


scheduled_settings: Callable[[type], list[str]] = functools.cache(_scheduled_settings)


def _native(value: Any) -> Any:
    if isinstance(value, np.floating):
        return float(str(value))  # float32's 0.001 is meant as 0.001.
    return value.item() if isinstance(value, np.generic) else value


def read_setting(name: str, kind: Any, value: Any) -> Any:
    """`value` as the kind's own type, or an InputError that names the setting."""
    if isinstance(value, str) and value.lower() == "none" and type(None) in typing.get_args(kind):
        return None
    try:
        is_list = isinstance(value, np.ndarray) and not admits(kind, np.ndarray)
        return _adapter(kind).validate_python(value.tolist() if is_list else _native(value))
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if isinstance(value, Schedule) and not admits(kind, Schedule):
            reason = "only a setting of the type `float | Schedule` takes a schedule"
        raise InputError(f"{name} (--{name.replace('_', '-')}) cannot be {value!r}: {reason.rstrip('.')}.") from None


def _tagged(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tagged(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_tagged(item) for item in value]
        return items if isinstance(value, list) else {TUPLE: items}
    return value


def to_json(value: Any, name_code: Callable[[Any], str] = repr, kind: Any = None) -> Any:
    """A setting as JSON holds it."""
    if isinstance(value, Schedule):
        if value.corners:
            return [f"{to_flag(level)}@{step}" for step, level in value._points()]
        parts = (value.start, value.end, value.duration, None if value.shape == "linear" else value.shape)
        return [part for part in parts if part is not None]
    if kind is Keywords:
        return _tagged(value)
    if isinstance(value, list | tuple):
        return [to_json(item, name_code) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    return name_code(value) if callable(value) else to_jsonable_python(value)


def _keyword_as_typed(value: Any) -> str:
    is_word = isinstance(value, str) and re.fullmatch(r"[\w./-]+", value) and _read_literal(value) == value
    return value if is_word else str(value).lower() if value is None or isinstance(value, bool) else repr(value)


def to_flag(value: Any) -> str:
    """A setting as it is typed after its flag."""
    if isinstance(value, dict):
        value = _storable(value)
        pairs = ",".join(f"{name}={_keyword_as_typed(item)}" for name, item in value.items()) or "none"
        with suppress(ValueError):
            if _read_keywords(pairs) == value:
                return pairs
        return repr(value)
    value = to_json(value)
    if isinstance(value, list):
        return ",".join(map(to_flag, value)) or "[]"
    if isinstance(value, float):
        return f"{value:.12g}" if float(f"{value:.12g}") == value else repr(value)
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
