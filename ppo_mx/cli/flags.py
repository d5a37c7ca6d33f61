# SHIM: all of this file. See parser.py.
"""Flags from dataclasses. tyro reads a command's options and prints the help, and the config reads its own settings."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from ppo_mx import Config, Schedule
from ppo_mx.config.metadata import suggest_setting
from ppo_mx.config.setting_types import admits, field_types, to_flag
from ppo_mx.errors import InputError

Options = TypeVar("Options")
Number = Annotated[str | None, tyro.conf.arg(metavar="N")]
"""Kept as text for the config to read, so that 1e6 works."""
HELP_FLAGS = {"-h", "--help"}


def _metavar(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "{" + ",".join(get_args(kind)) + "}"
    names = {
        Schedule: "X|SCHEDULE",
        dict: "NAME=VALUE,...",
        tuple: "N,N,...",
        bool: "{true,false}",
        int: "N",
        float: "X",
        str: "TEXT",
    }
    return names.get(get_origin(kind) or kind) or next(filter(None, map(_metavar, get_args(kind))), "")


_as_text = ConstructorRegistry()


@_as_text.primitive_rule
def _show_as_typed(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
    if info.type is bool or (isinstance(info.type, type) and issubclass(info.type, Config)):
        return None
    return PrimitiveConstructorSpec(
        nargs="*",
        metavar=_metavar(info.type),
        instance_from_str=",".join,
        is_instance=lambda value: True,
        str_from_instance=lambda value: [to_flag(value)],
    )


def _flag_name(argument: str) -> str | None:
    match = re.match(r"--([a-zA-Z][\w-]*)", argument)
    return match[1].replace("_", "-") if match else None


def _flag_names(kind: type) -> set[str]:
    names = {"help"}
    for name, field_kind in field_types(kind).items():
        names |= {name, f"no_{name}"} if field_kind is bool else {name}
    return {name.replace("_", "-") for name in names}


def _refuse_unknown_flags(arguments: Sequence[str], known: set[str]) -> None:
    for name in map(_flag_name, arguments):
        if name and name not in known:
            raise InputError(f"There is no flag --{name}.{suggest_setting('--' + name, Config, map(_dashed, known))}")


def parse_options(kind: type[Options], command: str, arguments: Sequence[str]) -> Options:
    _refuse_unknown_flags(arguments, _flag_names(kind))
    return tyro.cli(kind, args=arguments, prog=f"ppo-mx {command}", config=(tyro.conf.FlagCreatePairsOff,))


def parse_with_settings(
    kind: type[Options], config: Config, command: str, arguments: Sequence[str]
) -> tuple[Options, Config]:
    """A command's own options, and the config with a flag for each of its fields."""
    _refuse_unknown_flags(arguments, _flag_names(kind) | _flag_names(type(config)))
    if HELP_FLAGS.intersection(arguments):
        with suppress(SystemExit):
            parse_options(kind, command, ["--help"])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # tyro misreads nested unions.
            tyro.cli(type(config), default=config, args=["--help"], prog=f"ppo-mx {command}", registry=_as_text)
    own, settings = _separate_flags(kind, arguments)
    return parse_options(kind, command, own), parse_settings(config, settings)


def _separate_flags(kind: type, arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The flags that belong to `kind`, and the others, each with its values."""
    own: list[str] = []
    others: list[str] = []
    group = others
    for argument in arguments:
        if name := _flag_name(argument):
            group = own if name in _flag_names(kind) else others
        group.append(argument)
    return own, others


def parse_settings(config: Config, arguments: Sequence[str]) -> Config:
    """A flag's text is read by the same rules as a value in a module or in config.json."""
    kinds, words = field_types(type(config)), dict[str, list[str]]()
    values: list[str] | None = None
    for argument in arguments:
        if flag := _flag_name(argument):
            name, rest = flag.replace("-", "_"), argument[len(flag) + 2 :]
            if rest[:1] not in ("", "="):
                raise InputError(f"There is no flag {argument}.")
            words[name] = values = [rest[1:]] if rest else []
            words.pop(name.removeprefix("no_") if name not in kinds else f"no_{name}", None)
        elif values is None:
            raise InputError(f"{argument!r} belongs to no flag. A setting is typed as --name value.")
        else:
            values.append(argument)
    changes: dict[str, Any] = {}
    for name, given in words.items():
        if name not in kinds and (given or kinds.get(name.removeprefix("no_")) is not bool):
            raise InputError(f"--{name.replace('_', '-')} is no setting that takes a value.")
        if name not in kinds:
            changes[name.removeprefix("no_")] = False
        elif given or admits(kinds[name], tuple):
            changes[name] = ",".join(given)
        elif admits(kinds[name], bool):
            changes[name] = True
        else:
            raise InputError(f"--{name.replace('_', '-')} needs a value.")
    return config._changed(**changes)


def split_preset(command: str, arguments: Sequence[str]) -> tuple[str, list[str]]:
    """The preset comes first, because it decides which flags there are."""
    if arguments and not arguments[0].startswith("-"):
        return arguments[0], list(arguments[1:])
    if HELP_FLAGS.intersection(arguments):
        return "discrete", ["--help"]
    raise InputError(f"Name a preset or a .py file first, as in: ppo-mx {command} cartpole")


def split_assignment(text: str, flag: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"{flag} takes NAME=VALUE, not {text!r}.")
    return name.strip().replace("-", "_"), value


def _dashed(name: str) -> str:
    return "--" + name.replace("_", "-")
