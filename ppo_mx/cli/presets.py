"""Finding what to train: a shipped preset, the user's hyperparameter module, or a saved run's settings and code."""

import argparse
import importlib
import inspect
import pkgutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ppo_mx import Config, Schedule
from ppo_mx.cli.parser import Parser, asks_for_help
from ppo_mx.config.experiment import Experiment
from ppo_mx.config.setting_types import field_types, to_json
from ppo_mx.config.user_code import is_source
from ppo_mx.errors import InputError, printing_to_stderr, say, suggest
from ppo_mx.parallel.ranks import job_ranks
from ppo_mx.run_folder.folder import CONFIG, RunFolder

PRESET_FOR_HELP = "discrete"


@dataclass(frozen=True)
class Presets:
    """The shipped hyperparameter modules and trained agents."""

    package: str
    """Each of its modules defines a `config`."""
    pretrained: Path
    """A folder of run folders."""

    def names(self) -> list[str]:
        modules = pkgutil.iter_modules(importlib.import_module(self.package).__path__)
        return [module.name.replace("_", "-") for module in modules]

    def has(self, name: str) -> bool:
        return name.lower().replace("_", "-") in self.names()

    def module(self, name: str) -> ModuleType:
        """Import the preset with this name."""
        if not self.has(name):
            raise InputError(
                f"There is no preset {name!r}.{suggest(name, self.names())} "
                "`ppo-mx presets` lists them; a module of your own must end in .py."
            )
        return importlib.import_module(f"{self.package}.{name.lower().replace('-', '_')}")

    def find(self, source: str, current_code: bool = False) -> Experiment:
        """Return the experiment of a .py file, a preset or a run folder, in that order of precedence."""
        path = Path(source).expanduser()
        if is_source(source):
            return Experiment.of_file(path)
        if self.has(source) or not path.is_dir():
            module = self.module(source)
            if hasattr(module, "callbacks"):
                return Experiment(module.config, module.__name__)
            return Experiment(module.config)
        experiment = RunFolder(source).read_experiment(current_code)
        for changed in experiment.code.changed_paths():
            say(f"{changed} has changed, and the run's copy is used. To take the change, add --current-code.")
        return experiment

    def parse_experiment(
        self, parser: Parser, arguments: Sequence[str], on_every_rank: bool = False
    ) -> tuple[argparse.Namespace, Experiment]:
        """Parse `PRESET_OR_FILE.py [FLAGS]`, and return the options and the experiment with its flags applied.

        The options also have `source`, the first argument, and `settings`, the text of each setting that was typed.
        With `on_every_rank`, the ranks of an MPI job all fail if one cannot find the experiment.
        """
        # The source comes first, because it decides which flags there are.
        if arguments and not arguments[0].startswith("-"):
            source, *flags = arguments
        elif asks_for_help(arguments):
            source = PRESET_FOR_HELP
            flags = ["--help"]
        else:
            raise InputError(f"Name a preset or a .py file first, as in: {parser.prog} cartpole")
        with printing_to_stderr(), ExitStack() as stack:
            if on_every_rank:
                stack.enter_context(job_ranks().sync_errors())
            experiment = self.find(source, current_code="--current-code" in flags or "--current_code" in flags)
        parser.usage = "%(prog)s PRESET_OR_FILE.py [OPTIONS] [SETTINGS]"
        parser.add_argument(
            "--current-code",
            action="store_true",
            help="When starting from a run folder, use your files as they are now, and not the run's copies.",
        )
        options = parser.parse_with_settings(flags, experiment.config)
        options.source = source
        return options, experiment.replace(**options.settings)


def list_presets(arguments: list[str], presets: Presets) -> None:
    parser = Parser("presets", "List the shipped presets and trained agents.")
    parser.add_argument("--show", metavar="NAME", help="Print this preset's module, to copy and edit.")
    parser.add_argument(
        "--standalone", action="store_true", help="With --show, print a module that imports no other preset."
    )
    options = parser.parse(arguments)

    if options.show and options.standalone:
        print(_standalone_source(presets.module(options.show)), end="")
    elif options.show:
        print(inspect.getsource(presets.module(options.show)), end="")
    else:
        for name in presets.names():
            print(f"{name:19}{presets.module(name).__doc__}")
        print("\nTrained agents, for evaluate, record, plot and export:")
        for folder in sorted(presets.pretrained.iterdir()):
            if (folder / CONFIG).is_file():
                print(folder)


def _standalone_source(module: ModuleType) -> str:
    """Return a module that defines the preset's config from its class's defaults."""
    config_class = type(module.config)
    package = config_class.__module__.partition(".")[0]
    keywords = as_keywords(module.config, config_class())
    imports = f"from {package} import {config_class.__name__}\n"
    if "Schedule(" in keywords:
        imports += "from ppo_mx import Schedule\n"
    return f'"""{module.__doc__}"""\n\n{imports}\nconfig = {config_class.__name__}(\n{keywords})\n'


def as_keywords(config: Config, base: Config) -> str:
    """Return a line of Python, `name=value,`, for each setting in which `config` differs from `base`."""
    lines = []
    for name in field_types(type(config)):
        value = getattr(config, name)
        if value != getattr(base, name):
            lines.append(f"    {name}={_as_python(value)},\n")
    return "".join(lines)


def _as_python(value: Any) -> str:
    if isinstance(value, dict | tuple):
        return repr(value)
    if not isinstance(value, Schedule) or value.corners:
        return repr(to_json(value))
    arguments = [str(value.start), str(value.end)]
    if value.duration is not None:
        arguments.append(str(value.duration))
    if value.shape != "linear":
        arguments.append(f"shape={value.shape!r}")
    return f"Schedule({', '.join(arguments)})"
