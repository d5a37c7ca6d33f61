"""The parser of every command: argparse, with a flag for each setting of a config."""

import argparse
import re
from collections.abc import Sequence
from types import UnionType
from typing import Annotated, Any, Literal, NoReturn, Union, get_args, get_origin

from ppo_mx import Config, Schedule
from ppo_mx.config.metadata import field_help, suggest_setting
from ppo_mx.config.setting_types import admits, field_types, flag_of, to_flag
from ppo_mx.errors import InputError, suggest

FLAG = re.compile(r"--[a-zA-Z]")
SETTING_PREFIX = "setting:"
"""Keeps the settings apart from a command's own options in argparse's namespace."""
EVERYDAY_SETTINGS = (
    "env",
    "seed",
    "total_steps",
    "init_from",
    "num_envs",
    "horizon",
    "epochs",
    "minibatch_size",
    "learning_rate",
    "gamma",
    "clip_range",
    "entropy_weight",
)
"""--help shows these first."""
PLACEHOLDERS = {
    Schedule: "X|SCHEDULE",
    dict: "NAME=VALUE,...",
    tuple: "A,B,...",
    bool: "{true,false}",
    int: "N",
    float: "X",
}


class Parser(argparse.ArgumentParser):
    """A command's parser. Flags take hyphens or underscores, and bad input raises an InputError."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(f"ppo-mx {command}", description=description, formatter_class=_Formatter, add_help=False)
        self.add_argument("--help", action="help", help="Show this help. So does -h.")
        # argparse would take values such as -1e3 and -1,0 for flags.
        self._negative_number_matcher = re.compile(r"-[^-]")
        self._config_class: type[Config] | None = None

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Return the command's options."""
        return self.parse_intermixed_args(self._normalize(arguments))

    def parse_with_settings(self, arguments: Sequence[str], config: Config) -> argparse.Namespace:
        """Return the command's options. Each setting of `config` is a flag too, and `.settings` holds those given.

        A setting's text is left for the config to read, by the same rules as a value in a module or in config.json.
        """
        self._config_class = type(config)
        # An option of the command's own hides a setting of the same name.
        types = {name: hint for name, hint in field_types(type(config)).items() if not self._has_flag(flag_of(name))}
        if asks_for_help(arguments):
            self._describe_settings(config, types)  # This reads the classes' source, so only --help pays for it.
        else:
            self._add_settings(types)
        options, extras = self.parse_known_args(self._normalize(arguments))
        if extras:
            raise InputError(f"{extras[0]!r} does not follow a flag. Give a setting as --name value.")
        options.settings = {}
        for name, setting_type in types.items():
            words = vars(options).pop(SETTING_PREFIX + name, None)
            if words is not None:
                options.settings[name] = _join_words(name, setting_type, words)
        return options

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")

    def print_help(self, file: Any = None) -> None:
        print(self.format_help(), end="", file=file)  # argparse would hide a broken pipe.

    def _has_flag(self, flag: str) -> bool:
        return flag in self._option_string_actions

    def _add_settings(self, types: dict[str, Any]) -> None:
        """Add a flag for each setting, and a --no- flag for each that is true or false."""
        for name in types:
            self.add_argument(flag_of(name), dest=SETTING_PREFIX + name, nargs="*")
        for name in types:
            negation = flag_of(f"no_{name}")
            if types[name] in (bool, bool | None) and not self._has_flag(negation):
                self.add_argument(negation, dest=SETTING_PREFIX + name, action="store_const", const=["false"])

    def _describe_settings(self, config: Config, types: dict[str, Any]) -> None:
        """Add each setting to the help, with its value in `config`: the everyday ones, and then the rest by topic."""
        described = field_help(type(config))
        groups = {}
        topics = {name: "Everyday settings" for name in EVERYDAY_SETTINGS if name in types}
        for name in types:
            topics.setdefault(name, described[name].topic or "Your settings")
        for name, topic in topics.items():
            if topic not in groups:
                groups[topic] = self.add_argument_group(topic)
            text = f"{described[name].text} (default: {to_flag(getattr(config, name))})"
            groups[topic].add_argument(flag_of(name), metavar=_placeholder(types[name]), help=text.replace("%", "%%"))

    def _normalize(self, arguments: Sequence[str]) -> list[str]:
        """Return the arguments with hyphens in every flag, and refuse a flag that does not exist."""
        if asks_for_help(arguments):
            return ["--help"]
        normalized = []
        for argument in arguments:
            if not FLAG.match(argument):
                normalized.append(argument)
                continue
            flag, equals, value = argument.partition("=")
            flag = flag.replace("_", "-")
            if not self._has_flag(flag):
                raise InputError(f"There is no flag {flag}.{self._suggest_flag(flag)}")
            takes_several = self._option_string_actions[flag].nargs in ("*", "+")
            if equals and takes_several and not value.startswith("--"):
                normalized += [flag, value]  # so that further values may follow, as in --hidden-sizes=64 64
            else:
                normalized.append(flag + equals + value)
        return normalized

    def _suggest_flag(self, flag: str) -> str:
        flags = list(self._option_string_actions)
        if self._config_class is not None:
            return suggest_setting(flag, self._config_class, flags)
        suggestion = suggest(flag, flags)
        if self._has_flag("--set"):
            suggestion += " To change a setting, use --set NAME=VALUE."
        return suggestion


class _Formatter(argparse.HelpFormatter):
    def _format_args(self, action: argparse.Action, default_metavar: str) -> str:
        """Show an option's metavar as it is written, where argparse would repeat it for several values."""
        if action.option_strings and isinstance(action.metavar, str):
            return action.metavar
        return super()._format_args(action, default_metavar)


def asks_for_help(arguments: Sequence[str]) -> bool:
    return "-h" in arguments or "--help" in arguments


def parse_settings(config: Config, arguments: Sequence[str]) -> Config:
    """Return the config with these flags applied."""
    options = Parser("train", "").parse_with_settings(arguments, config)
    return config._changed(**options.settings)


def _join_words(name: str, setting_type: Any, words: list[str]) -> str:
    """Return the text of a setting from the words that followed its flag."""
    if words or admits(setting_type, tuple):
        return ",".join(words)
    if admits(setting_type, bool):
        return "true"
    raise InputError(f"{flag_of(name)} needs a value.")


def _placeholder(setting_type: Any) -> str:
    """Return what --help shows for a value of this type."""
    origin = get_origin(setting_type) or setting_type
    if origin is Literal:
        return "{" + ",".join(str(choice) for choice in get_args(setting_type)) + "}"
    if origin in (Annotated, Union, UnionType):
        return _placeholder(get_args(setting_type)[0])
    return PLACEHOLDERS.get(origin, "TEXT")
