"""Finding what to train: a shipped preset, the user's hyperparameter module, or a saved run's settings and code."""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ppo_mx import Config, Schedule
from ppo_mx.cli.parser import Parser, asks_for_help
from ppo_mx.config import syntax
from ppo_mx.config.constants import loaded_module
from ppo_mx.config.experiment import Experiment, Origin, with_defaults
from ppo_mx.config.lint import refuse_lost_edits
from ppo_mx.config.setting_types import field_types, to_json
from ppo_mx.config.user_code import is_source
from ppo_mx.errors import InputError, printing_to_stderr, say, suggest
from ppo_mx.parallel.ranks import job_ranks
from ppo_mx.run_folder.folder import RunFolder, expand_path, shipped_agents

PRESET_FOR_HELP = "discrete"


@dataclass(frozen=True)
class Presets:
    """The shipped hyperparameter modules."""

    package: str
    """Each of its modules defines a `config`."""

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

    def find(self, source: str, flags: Sequence[str] = ()) -> Experiment:
        """Return the experiment of a .py file, a preset or a run folder, in that order of precedence.

        The command's `flags` are not applied.
        """
        path = expand_path(source)
        if is_source(source):
            experiment = Experiment.of_file(path)
            modules = list(experiment.code.loaded().values())
            origin = self._origin_of_file(path, experiment.config, self._imported_by(modules))
        elif self.has(source) or not path.is_dir():
            module = self.module(source)
            modules = [module]
            experiment = Experiment(module.config)
            if hasattr(module, "callbacks"):
                experiment = Experiment(module.config, module.__name__)
            origin = Origin(_preset_name(module), str(module.__file__), "the preset", experiment.to_data())
        else:
            return _experiment_like_run(source, current_code="--current-code" in flags or "--current_code" in flags)

        for module in modules:  # The list grows by the presets that each builds on.
            modules += [preset for preset in self._imported_by([module]) if preset not in modules]
        for module in modules:
            if module.__package__ == self.package:
                _refuse_edit_in_other_copy(module, path)
        refuse_lost_edits(modules, flags)
        return dataclasses.replace(experiment, origin=origin)

    def _imported_by(self, modules: Sequence[ModuleType]) -> list[ModuleType]:
        """Return the presets that these modules have imported."""
        names = []
        for module in modules:
            names += syntax.imported_modules(loaded_module(module).source, module.__package__ or "")
        return [sys.modules[name] for name in names if name in sys.modules and name.startswith(f"{self.package}.")]

    def _origin_of_file(self, path: Path, config: Config, imported: Sequence[ModuleType]) -> Origin:
        """Return a module's origin. It builds on the closest of the presets that it imports."""
        if not imported:
            return Origin(path.stem, str(path.resolve()), "the defaults", with_defaults({"suite": config._suite.name}))
        base = min(imported, key=lambda preset: len(_differing_settings(config, preset.config)))
        return Origin(
            path.stem, str(path.resolve()), f"the preset {_preset_name(base)}", Experiment(base.config).to_data()
        )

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
            experiment = self.find(source, flags)
        parser.usage = "%(prog)s PRESET_OR_FILE.py [OPTIONS] [SETTINGS]"
        parser.add_argument(
            "--current-code",
            action="store_true",
            help="When starting from a run folder, use your files as they are now, and not the run's copies.",
        )
        options = parser.parse_with_settings(flags, experiment.config)
        options.source = source
        return options, experiment.replace(**options.settings)


def _preset_name(module: ModuleType) -> str:
    return module.__name__.rpartition(".")[2].replace("_", "-")


def _experiment_like_run(source: str, current_code: bool) -> Experiment:
    """Return the experiment of a new run with a saved run's settings and code."""
    folder = RunFolder(source)
    experiment = folder.read_experiment(current_code)
    for changed in experiment.code.changed_paths():
        say(f"{changed} has changed, and the run's copy is used. To use the changed file, add --current-code.")
    origin = Origin(folder.read_record().source, source, "that run", with_defaults(folder.read_settings()))
    return dataclasses.replace(experiment, origin=origin, is_as_saved=False)


def _refuse_edit_in_other_copy(preset: ModuleType, source: Path) -> None:
    """Refuse an installed preset that differs from the one in a clone around the script, the source or the user."""
    loaded = Path(str(preset.__file__))
    in_clone = Path(*preset.__name__.split(".")).with_suffix(".py")
    for root in (*Path(sys.argv[0]).absolute().parents, *source.absolute().parents, Path.cwd()):
        other = root / in_clone
        if other.is_file() and syntax.source_digest(other.read_bytes()) != syntax.source_digest(loaded.read_bytes()):
            raise InputError(
                f"{other} differs from the installed {loaded}, which is the one that would train. "
                f"To train the clone's, run this in {root}: pip install -e ."
            )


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
        print("\nTrained agents. Use a name in place of a run folder, as in evaluate, record and --init-from:")
        for name in shipped_agents():
            folder = RunFolder(name)
            print(f"{name:28}{folder.read_settings()['env']}, after {folder.checkpoints.steps()[-1]:,} steps")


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
    names = _differing_settings(config, base)
    if "init_from" in names:  # `replace` would otherwise choose these two.
        names += [name for name in ("epsilon", "learning_rate") if name not in names]
    return "".join(f"    {name}={_as_python(getattr(config, name))},\n" for name in names)


def _differing_settings(config: Config, base: Config) -> list[str]:
    return [name for name in field_types(type(config)) if getattr(config, name) != getattr(base, name, None)]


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
