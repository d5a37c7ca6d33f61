"""Working out what a run is before it trains: its env, its code and its data, and from those its record."""

import dataclasses
import functools
import hashlib
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from ppo_mx.config import Config, references, syntax
from ppo_mx.config.experiment import Experiment, with_defaults
from ppo_mx.config.setting_types import field_types, to_flag
from ppo_mx.config.user_code import UserCode, is_installed, registering_module
from ppo_mx.envs.probe import EnvDescription, probe_env
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError
from ppo_mx.run import data_files
from ppo_mx.run_folder.folder import RunFolder, weights_digest
from ppo_mx.run_folder.record import RunRecord, differing_names, record_from_settings

PACKAGE = Path(__file__).parents[1]
LIBRARY = (
    "algorithm/*.py",
    "envs/*.py",
    "runtime/*.py",
    "arrays.py",
    "config/schedules.py",
    "distributions.py",
    "networks.py",
    "run/evaluation.py",
    "seeds.py",
)
"""Our own code that decides what a run learns and scores."""

_files_that_read_data: set[str] = set()
"""The user's files whose env has read data in this process, and so may hold it in a cache."""


@dataclass(frozen=True)
class TrainingJob:
    """What the processes that train are asked to do."""

    experiment: Experiment
    folder: RunFolder
    resuming: bool
    quiet: bool
    provenance: dict[str, Any]
    """The command, the versions and the machine, as the process that the user started sees them."""


@dataclass(frozen=True)
class RunPlan:
    """A checked experiment, with all the code that it needs in memory, where later edits cannot reach it."""

    experiment: Experiment
    env: EnvDescription
    record: RunRecord

    def with_seed(self, seed: int) -> "RunPlan":
        return RunPlan(self.experiment.replace(seed=seed), self.env, dataclasses.replace(self.record, seed=seed))

    def create(self, folder: RunFolder, is_selection: bool = False) -> None:
        """Write a run that has not begun, which `resume` then trains."""
        with folder.lock():
            folder.write_record(dataclasses.replace(self.record, status="stopped", is_selection=is_selection))
            folder.write_experiment(self.experiment.to_data(), self.experiment.code)

    def refuse_other_run(self, folder: RunFolder, flag: str) -> None:
        """Raise InputError if the folder holds a run of another method, task or seed. `flag` names the folder."""
        if not folder.holds_run:
            return
        record = folder.read_record()
        differences = record.differences(self.record)
        if differences:
            name = next(iter(differences))
            found = describe_difference(name, record.current_facts()[name], differences[name])
            raise InputError(f"{folder.path} has {found}. Choose another {flag}.{_advice(differences[name])}")


def describe_difference(name: str, old: Any, new: Any) -> str:
    """Say how one fact of a record differs, in words that follow "the run has"."""
    if name in ("code", "data", "constants"):
        return f"other {name}: {', '.join(differing_names(old, new))} has changed"
    if name == "init_from":
        return "other init_from weights"
    return f"{name} {to_flag(old)}, not {to_flag(new)}"


def _advice(value: Any) -> str:
    if references.holds_unsaved(value):
        return (
            " Code that is not in a file cannot be compared. If it is the same, call ppo_mx.resume(run, code=config)."
        )
    return ""


def plan_run(
    experiment: Experiment, spaces: Spaces | None = None, share_on_host: float = 1.0, is_new_run: bool = True
) -> RunPlan:
    """Check an experiment, try out its env, and make its record. The other arguments are those of `probe_env`."""
    code = experiment.code
    if code.has_other_version_loaded():
        raise InputError("This process has imported another version of the run's files. Start a new process.")
    with code.importable():
        experiment = experiment.validated()
        experiment.import_module()
        with code.in_use(), data_files.watching() as openings:
            env = probe_env(experiment, spaces, share_on_host, is_new_run)
        defining = code.add_modules(_defining_modules(experiment, env))
        code.add_modules([*code.files, experiment.module or ""])  # Files that only set values are kept too.
        code.note_constants()
        openings = _all_openings(experiment, defining, openings)
        return RunPlan(experiment, env, _make_record(experiment, env, defining, openings))


def may_hold_data(code: UserCode) -> bool:
    """Return whether this process has loaded the code and seen its env read data, which it may have cached."""
    return any(code.files[name].path in _files_that_read_data for name in code.loaded())


def _defining_modules(experiment: Experiment, env: EnvDescription) -> list[str]:
    """Return the modules that define the env, or a setting's function or class."""
    module, _, env_id = experiment.config.env.rpartition(":")
    modules = [module, registering_module(env_id), registering_module(env.name), *env.modules]
    for reference in experiment.code_references():
        if reference.startswith(references.UNSAVED):
            modules.append(getattr(references.unsaved.get(reference), "__module__", ""))
        else:
            modules.append(reference.partition(":")[0])
    if experiment.module and hasattr(experiment.import_module(), "callbacks"):
        modules.append(experiment.module)
    return modules


def _all_openings(
    experiment: Experiment, defining: set[str], in_probe: set[data_files.Opening]
) -> set[data_files.Opening]:
    """Return the files that the code opens as it is imported and in the env's first steps."""
    code = experiment.code
    openings = set(in_probe)
    has_missed_some = may_hold_data(code)
    for name, module in code.loaded().items():
        if name in defining:
            on_import = data_files.opened_on_import(module)
            if on_import is None:
                has_missed_some = True
            else:
                openings |= on_import
    if has_missed_some:
        loaded_modules = defining & code.loaded().keys()
        child = code.call_in_child(_openings_of_new_process, experiment, loaded_modules)
        openings |= child.result()
    if data_files.files_read(in_probe):
        _files_that_read_data.update(code.files[name].path for name in defining)
    return openings


def _openings_of_new_process(experiment: Experiment, modules: set[str]) -> set[data_files.Opening]:
    """Import the modules and probe the env. A process that lacks some of the user's setup sees what it can."""
    with data_files.watching() as openings, suppress(InputError):
        for name in modules:
            references.import_module(name, "This run")
        probe_env(experiment, is_new_run=False)
    for name in modules & sys.modules.keys():  # Receiving the experiment may have imported them already.
        openings |= data_files.opened_on_import(sys.modules[name]) or set()
    return openings


def _make_record(
    experiment: Experiment, env: EnvDescription, defining: set[str], openings: set[data_files.Opening]
) -> RunRecord:
    config = experiment.config
    code = experiment.code
    settings = with_defaults(experiment.to_data())
    settings["module_values"] = {name: values for name, values in code.constants.items() if name in defining}
    record = record_from_settings(settings, config._suite.env_name(env.name))

    finder = data_files.DataFinder(openings)
    facts = {}
    for name, value in record.current_facts().items():
        if name not in ("env", "constants", "code", "data", "init_from"):
            facts[name] = finder.add_setting(name, value)
    own_data_setting = {}
    if field_types(type(config))["data"] is field_types(Config)["data"]:
        finder.add_patterns(config.data)
    else:  # The user's subclass has a setting of its own by that name.
        own_data_setting["the setting data"] = str(finder.add_setting("data", settings["data"]))
    facts["data"] = finder.digests() | own_data_setting
    facts["code"] = {name: syntax.source_digest(code.files[name].source) for name in sorted(defining)}
    facts["package"] = _env_package(config, env)
    if config.init_from:
        facts["init_from"] = weights_digest(config.init_from)
    library = library_digest(config._suite.source_folder)
    source = experiment.origin.name if experiment.origin else None
    return dataclasses.replace(record.with_facts(facts), library=library, changes=[], status="running", source=source)


def _env_package(config: Config, env: EnvDescription) -> str:
    """Return the name and the version of the installed package that defines the env, or "" if none does."""
    package = config._suite.package or env.modules[0].partition(".")[0]
    if config.vector_env == "envpool":
        package = "envpool"
    if not is_installed(getattr(sys.modules.get(package), "__file__", None) or ""):
        return ""
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:  # It is installed under another name. Finding that is slow.
        distributions = metadata.packages_distributions().get(package, [])
        return " ".join([package, *map(metadata.version, distributions)])


@functools.cache
def library_digest(suite_folder: Path | None = None) -> str:
    """Return a digest of our own training code, which users may have edited."""
    files = [file for pattern in LIBRARY for file in sorted(PACKAGE.glob(pattern))]
    if suite_folder:
        files += sorted(suite_folder.glob("*.py"))
    sources = [file.read_bytes() for file in files]
    # Parsing them takes a fifth of a second, so the result is kept beside Python's own cache.
    cache = PACKAGE / "__pycache__" / f"digest-{hashlib.sha256(b''.join(sources)).hexdigest()}"
    with suppress(OSError):
        digest = cache.read_text()
        if digest:  # It is empty while another run writes it.
            return digest
    digest = syntax.digest_of([syntax.source_digest(source) for source in sources])
    with suppress(OSError):
        cache.write_text(digest)
    return digest
