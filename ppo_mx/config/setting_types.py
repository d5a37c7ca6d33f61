"""The types of value that a setting holds. Each is read from Python, a flag or JSON, and written as the last two."""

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
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, ConfigDict, Field, PlainValidator, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from ppo_mx.config.references import is_reference
from ppo_mx.config.schedules import Schedule, Shape
from ppo_mx.errors import InputError

OPTIMIZERS = ("adam", "rmsprop", "sgd", "soap")
DISTRIBUTIONS = ("gaussian", "beta")
COLUMN_NAME = r"\w[\w ./-]*"  # The first character keeps a spreadsheet from reading a formula.
TUPLE_KEY = "$tuple"
"""Marks a tuple among an env's keywords in JSON, since an env may compare with one."""
LITERAL_WORDS = {"true": True, "false": False, "none": None, "null": None}
SCHEDULE_USAGE = "expected a number, or a schedule as START,END[,STEPS][,SHAPE] or VALUE@STEP,VALUE@STEP,..."
# One wrapper in a flag's list: a reference to code that no file holds, or a name with any keywords in brackets.
WRAPPER = re.compile(r"<\w+>\S*?#\w+|[^\s,()\[\]]+(?:\(.*?\)(?=[\s,]|$))?")
DOTTED_WRAPPER = re.compile(r"(?:(?P<module>[\w.]+)\.)?(?P<call>\w+(?:\(.*\))?)")


def _read_number(value: Any) -> Any:
    """Let a whole number be typed as 1e6 or 1,000,000."""
    if not isinstance(value, str) or value.isdecimal():
        return value
    without_separators = re.sub(r"(?<=\d),(?=\d{3}\b)", "", value)
    try:
        return float(without_separators)
    except ValueError:
        raise ValueError("expected a whole number, such as 1000000 or 1e6") from None


def _read_list(value: Any) -> Any:
    """Let a list be typed as 64,64 or [64 64], or be a single number."""
    if isinstance(value, int | float):
        return [value]
    if not isinstance(value, str):
        return value
    if value.lower() == "none":
        return []
    return re.findall(r"[^\s,:()\[\]]+", value)


def _read_path(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def _read_paths(value: Any) -> Any:
    """Split text at its commas only, since a path may hold spaces and brackets."""
    value = _read_path(value)
    if not isinstance(value, str):
        return value
    paths = [path.strip() for path in value.split(",")]
    return [path for path in paths if path.lower() not in ("", "none", "[]")]


def is_code(value: Any) -> bool:
    """Return whether a value is a function, a class or a 'module:attribute' reference."""
    return callable(value) or (isinstance(value, str) and is_reference(value))


def _read_code(value: Any) -> Any:
    if not is_code(value):
        raise ValueError("expected a function, a class or a 'module:attribute' reference")
    return value


def _read_name_or_code(names: tuple[str, ...], value: Any) -> Any:
    if not isinstance(value, str) or is_reference(value):
        return _read_code(value)
    if value.lower() not in names:
        raise ValueError(f"expected {', '.join(names)} or a 'module:attribute' reference")
    return value.lower()


def _read_wrappers(value: Any) -> tuple[Any, ...]:
    if isinstance(value, str):
        if value.lower() == "none":
            return ()
        value = WRAPPER.findall(value)
    if not isinstance(value, list | tuple):
        value = [value]
    return tuple(_read_wrapper(item) for item in value)


def _read_wrapper(value: Any) -> Any:
    """Let a wrapper be typed as module.Name too, or by its bare name if it is one of Gymnasium's."""
    if isinstance(value, str):
        match = DOTTED_WRAPPER.fullmatch(value)
        if match:
            module = match["module"] or "gymnasium.wrappers"
            value = f"{module}:{match['call']}"
    return _read_code(value)


def _read_keywords(value: Any) -> dict[str, Any]:
    """Read a dict, its literal, or NAME=VALUE pairs."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = _read_literal(value)
    elif isinstance(value, str):
        value = _read_pairs(value)
    if not isinstance(value, abc.Mapping) or TUPLE_KEY in value:
        raise ValueError("expected a dict")
    return _copy_for_saving(dict(value))


def _read_pairs(text: str) -> dict[str, Any]:
    if text.lower() in ("", "none"):
        return {}
    keywords = {}
    for pair in re.split(r"[\s,]+(?=[A-Za-z_]\w*=)", text.strip()):
        if not re.match(r"[A-Za-z_]\w*=", pair):
            raise ValueError("expected NAME=VALUE pairs, as in is_slippery=false,map_name=8x8")
        name, _, literal = pair.partition("=")
        keywords[name] = _read_literal(literal)
    return keywords


def _read_literal(text: str) -> Any:
    """Return the value of a JSON or Python literal, or else the text itself."""
    text = text.strip()
    if text.lower() in LITERAL_WORDS:
        return LITERAL_WORDS[text.lower()]
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text)
    return text


def _copy_for_saving(value: Any) -> Any:
    """Return a copy of a keyword's value in the types that a run can save. Tuples that JSON marked are restored."""
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        if value.keys() == {TUPLE_KEY} and isinstance(value[TUPLE_KEY], list):
            return tuple(_copy_for_saving(item) for item in value[TUPLE_KEY])
        return {key: _copy_for_saving(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_copy_for_saving(item) for item in value]
    if isinstance(value, tuple):
        return tuple(_copy_for_saving(item) for item in value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float | np.generic):
        return _from_numpy(value)
    raise ValueError(f"a run cannot save {value!r}. Pass it to the env in an env_factory")


def _from_numpy(value: Any) -> Any:
    if isinstance(value, np.floating):
        return float(str(value))  # float32's 0.001 is meant as 0.001.
    if isinstance(value, np.generic):
        return value.item()
    return value


def _read_schedule(value_type: Any, value: Any) -> Schedule | float:
    """Read a constant or a schedule, whose values must be of `value_type`."""
    if isinstance(value, Schedule):
        return _validate_schedule(value_type, value)
    parts = _read_list(value)
    if not isinstance(parts, list | tuple) or not parts:
        raise ValueError(SCHEDULE_USAGE)
    if all(isinstance(part, str) and part.count("@") == 1 for part in parts):
        return _validate_schedule(value_type, _parse_piecewise(parts))
    if len(parts) == 1:
        return _validate(value_type, parts[0])
    return _validate_schedule(value_type, _parse_start_and_end(parts))


def _parse_piecewise(parts: Sequence[str]) -> Schedule:
    points: list[tuple[Any, Any]] = []
    for part in parts:
        value, step = part.split("@")
        points.append((_validate(CountOrZero, step), value))
    return Schedule.piecewise(points)


def _parse_start_and_end(parts: Sequence[Any]) -> Schedule:
    numbers = list(parts)
    shape = "linear"
    if len(numbers) > 2 and isinstance(numbers[-1], str) and numbers[-1].isalpha():
        shape = numbers.pop().lower()
    if len(numbers) > 3:
        raise ValueError(SCHEDULE_USAGE)
    return dataclasses.replace(Schedule(*numbers), shape=typing.cast(Shape, shape))


def _validate_schedule(value_type: Any, given: Schedule) -> Schedule:
    corners = tuple((_validate(Count, step), _validate(value_type, value)) for step, value in given.corners)
    schedule = Schedule(
        start=_validate(value_type, given.start),
        end=_validate(value_type, given.end),
        duration=_validate(Count | None, given.duration),
        shape=_validate(Shape, given.shape),
        corners=corners,
    )
    if corners and (schedule.shape != "linear" or not _has_rising_steps(schedule)):
        raise ValueError("a piecewise schedule must be linear, and its steps must increase")
    if schedule.shape == "exponential" and min(schedule.start, schedule.end) <= 0:
        raise ValueError("an exponential schedule must start and end above 0")
    return schedule


def _has_rising_steps(schedule: Schedule) -> bool:
    if schedule.duration is None:
        return False
    steps = [step for step, _ in schedule._points()]
    return all(earlier < later for earlier, later in itertools.pairwise(steps))


Count = Annotated[int, Field(ge=1), BeforeValidator(_read_number)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(_read_number)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Scheduled = Annotated[Schedule | float, PlainValidator(functools.partial(_read_schedule, NonNegative))]
ScheduledFraction = Annotated[Schedule | float, PlainValidator(functools.partial(_read_schedule, Fraction))]
ScheduledNumber = Annotated[Schedule | float, PlainValidator(functools.partial(_read_schedule, float))]
Sizes = Annotated[tuple[Count, ...], BeforeValidator(_read_list)]
Margins = Annotated[tuple[CountOrZero, ...], Field(min_length=4, max_length=4), BeforeValidator(_read_list)]
Name = Annotated[str, Field(pattern=f"^{COLUMN_NAME}$")]
Names = Annotated[tuple[Name, ...], BeforeValidator(_read_list)]
Location = Annotated[str, BeforeValidator(_read_path)]
Locations = Annotated[tuple[Location, ...], BeforeValidator(_read_paths)]
Factory = Annotated[Callable[..., Any] | str, PlainValidator(_read_code)]
Optimizer = Annotated[Callable[..., Any] | str, PlainValidator(functools.partial(_read_name_or_code, OPTIMIZERS))]
Distribution = Annotated[Callable[..., Any] | str, PlainValidator(functools.partial(_read_name_or_code, DISTRIBUTIONS))]
Wrappers = Annotated[abc.Sequence[Callable[..., Any] | str], PlainValidator(_read_wrappers)]
Keywords = Annotated[dict[str, Any], PlainValidator(_read_keywords)]


def _field_types(config_class: type) -> dict[str, Any]:
    """Return the type of each setting."""
    hints = typing.get_type_hints(config_class, include_extras=True)
    return {field.name: _with_reader(hints[field.name]) for field in dataclasses.fields(config_class)}


field_types: Callable[[type], dict[str, Any]] = functools.cache(_field_types)


def _with_reader(hint: Any) -> Any:
    """Return a subclass's plain annotation, made to read flags and JSON as our own types do."""
    options = [hint]
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        options = list(typing.get_args(hint))
    is_optional = types.NoneType in options
    if is_optional:
        options.remove(types.NoneType)

    readable: Any
    if Schedule in options:
        readable = ScheduledNumber
    elif options == [int]:
        readable = Annotated[int, BeforeValidator(_read_number)]
    elif len(options) == 1 and _is_collection(options[0]):
        readable = Annotated[options[0], BeforeValidator(_read_list)]
    else:
        return hint
    if is_optional:
        return readable | None
    return readable


def _is_collection(hint: Any) -> bool:
    origin = typing.get_origin(hint) or hint
    return origin in (tuple, list, set, frozenset, abc.Sequence)


def admits(setting_type: Any, wanted: Any) -> bool:
    """Return whether a setting of this type can be a `wanted`, or hold one."""
    if wanted in (setting_type, typing.get_origin(setting_type)):
        return True
    return any(admits(part, wanted) for part in typing.get_args(setting_type))


def _scheduled_settings(config_class: type) -> list[str]:
    """Return the names of the settings that take a schedule."""
    return [name for name, setting_type in field_types(config_class).items() if admits(setting_type, Schedule)]


scheduled_settings: Callable[[type], list[str]] = functools.cache(_scheduled_settings)


def read_setting(name: str, setting_type: Any, value: Any) -> Any:
    """Return `value` as the setting's own type, or raise an InputError that names the setting."""
    if isinstance(value, str) and value.lower() == "none" and types.NoneType in typing.get_args(setting_type):
        return None
    try:
        if isinstance(value, np.ndarray) and not admits(setting_type, np.ndarray):
            return _validate(setting_type, value.tolist())
        return _validate(setting_type, value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if isinstance(value, Schedule) and not admits(setting_type, Schedule):
            reason = "only a setting of the type `float | Schedule` takes a schedule"
        raise InputError(f"{name} ({flag_of(name)}) cannot be {value!r}: {reason.rstrip('.')}.") from None


def _validate(setting_type: Any, value: Any) -> Any:
    return _adapter(setting_type).validate_python(_from_numpy(value))


@functools.cache
def _adapter(setting_type: Any) -> TypeAdapter[Any]:
    if dataclasses.is_dataclass(setting_type):
        return TypeAdapter(setting_type)  # pydantic refuses a config for a dataclass.
    return TypeAdapter(setting_type, config=ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True))


def to_json(value: Any, name_code: Callable[[Any], str] = repr, setting_type: Any = None) -> Any:
    """Return a setting's value as JSON holds it. `name_code` names a function or class."""
    if isinstance(value, Schedule):
        return _schedule_to_json(value)
    if setting_type is Keywords:
        return _mark_tuples(value)
    if isinstance(value, list | tuple):
        return [to_json(item, name_code) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    if callable(value):
        return name_code(value)
    return to_jsonable_python(value)


def _schedule_to_json(schedule: Schedule) -> list[Any]:
    if schedule.corners:
        return [f"{to_flag(value)}@{step}" for step, value in schedule._points()]
    parts: list[Any] = [schedule.start, schedule.end]
    if schedule.duration is not None:
        parts.append(schedule.duration)
    if schedule.shape != "linear":
        parts.append(schedule.shape)
    return parts


def _mark_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mark_tuples(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_mark_tuples(item) for item in value]
    if isinstance(value, tuple):
        return {TUPLE_KEY: [_mark_tuples(item) for item in value]}
    return value


def flag_of(name: str) -> str:
    """Return the flag of the setting with this name."""
    return "--" + name.replace("_", "-")


def to_flag(value: Any) -> str:
    """Return a setting's value as it is typed after its flag."""
    if isinstance(value, dict):
        return _keywords_to_flag(_copy_for_saving(value))
    value = to_json(value)
    if isinstance(value, list):
        return ",".join(to_flag(item) for item in value) or "[]"
    if isinstance(value, float):
        short = f"{value:.12g}"
        if float(short) == value:
            return short
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value)


def _keywords_to_flag(keywords: Any) -> str:
    """Return NAME=VALUE pairs if they read back as the same keywords, and otherwise a literal."""
    pairs = ",".join(f"{name}={_keyword_to_flag(value)}" for name, value in keywords.items()) or "none"
    with suppress(ValueError):
        if _read_keywords(pairs) == keywords:
            return pairs
    return repr(keywords)


def _keyword_to_flag(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and re.fullmatch(r"[\w./-]+", value) and _read_literal(value) == value:
        return value
    return repr(value)
