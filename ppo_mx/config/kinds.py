"""The kinds of value that a setting holds, and how each is read from Python, a flag or JSON."""

import dataclasses
import functools
import re
import typing
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, PlainValidator, TypeAdapter, ValidationError

from ppo_mx.config.schedules import Schedule
from ppo_mx.errors import InputError

FINITE = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)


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
        return re.findall(r"[^\s,:()\[\]]+", value)
    return [value] if isinstance(value, int | float) else value


def _read_factory(value: Any) -> Any:
    if callable(value) or (isinstance(value, str) and re.fullmatch(r"[\w.]+:[\w.]+", value)):
        return value
    raise ValueError("expected a function, a class or a 'module:attribute' reference")


Count = Annotated[int, Field(ge=1), BeforeValidator(_read_number)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(_read_number)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Sizes = Annotated[tuple[Count, ...], BeforeValidator(_read_list)]
Margins = Annotated[tuple[CountOrZero, ...], Field(min_length=4, max_length=4), BeforeValidator(_read_list)]
Factory = Annotated[Callable[..., Any] | str, PlainValidator(_read_factory)]


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=FINITE)


def _read_schedule(level: Any, value: Any) -> Schedule | float:
    parts = dataclasses.astuple(value) if isinstance(value, Schedule) else _read_list(value)
    if not isinstance(parts, list | tuple) or not 1 <= len(parts) <= 3:
        raise ValueError("expected a number, or a schedule as START,END or START,END,STEPS")
    levels = [_adapter(level).validate_python(part) for part in parts[:2]]
    if len(parts) == 1:
        return levels[0]
    duration = _adapter(Count | None).validate_python(parts[2]) if len(parts) == 3 else None
    return Schedule(levels[0], levels[1], duration)


Scheduled = Annotated[Schedule | float, PlainValidator(functools.partial(_read_schedule, NonNegative))]
ScheduledFraction = Annotated[Schedule | float, PlainValidator(functools.partial(_read_schedule, Fraction))]


def _setting_kinds(config_class: type) -> dict[str, Any]:
    hints = typing.get_type_hints(config_class, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(config_class)}


setting_kinds: Callable[[type], dict[str, Any]] = functools.cache(_setting_kinds)


def read_setting(name: str, kind: Any, value: Any) -> Any:
    """`value` as the kind's own type, or an InputError that names the setting."""
    if isinstance(value, str) and value.lower() == "none" and type(None) in typing.get_args(kind):
        return None
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        raise InputError(f"{name} (--{name.replace('_', '-')}) cannot be {value!r}: {reason}.") from None


def plain(value: Any) -> Any:
    """A setting as JSON holds it."""
    if isinstance(value, Schedule):
        return [part for part in dataclasses.astuple(value) if part is not None]
    return list(value) if isinstance(value, tuple) else value


def as_typed(value: Any) -> str:
    """A setting as it is typed after its flag."""
    value = plain(value)
    if isinstance(value, list):
        return ",".join(map(as_typed, value))
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
