"""ppo-mx presets"""

import inspect
from dataclasses import dataclass
from types import ModuleType

from ppo_mx.analysis.runs import find_runs
from ppo_mx.cli.flags import parse_options
from ppo_mx.cli.presets import Presets, as_keywords


@dataclass(frozen=True)
class Options:
    """List the shipped presets and trained agents."""

    show: str | None = None
    """Print this preset's module, to copy and edit."""
    standalone: bool = False
    """With --show, print a module that imports no other preset."""


def _standalone(module: ModuleType) -> str:
    kind = type(module.config)
    package, values = kind.__module__.partition(".")[0], as_keywords(module.config, kind())
    imports = sorted(
        {f"from {package} import {kind.__name__}", *["from ppo_mx import Schedule"] * ("Schedule(" in values)}
    )
    return "\n".join([f'"""{module.__doc__}"""', "", *imports, "", f"config = {kind.__name__}(", f"{values})", ""])


def main(arguments: list[str], presets: Presets) -> None:
    options = parse_options(Options, "presets", arguments)
    if options.show:
        module = presets.module(options.show)
        print(_standalone(module) if options.standalone else inspect.getsource(module), end="")
        return
    for name in presets.names():
        print(f"{name:19}{presets.module(name).__doc__}")
    print("\nTrained agents, for evaluate, record, plot and export:")
    for run in find_runs([presets.pretrained]):
        print(run.path)
