"""The package's three entry points."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from ppo_mx.config import references
from ppo_mx.config.experiment import Recipe
from ppo_mx.config.settings import Config
from ppo_mx.errors import InputError
from ppo_mx.parallel.launch import launch
from ppo_mx.policy import Policy
from ppo_mx.run.callbacks import Callback
from ppo_mx.run.job import Job
from ppo_mx.run.saved import load_agent
from ppo_mx.run_folder.folder import PathLike, RunFolder, default_run_dir
from ppo_mx.run_folder.provenance import describe_process


def train(
    config: Config,
    run_dir: PathLike | None = None,
    *,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
) -> Path:
    """Train a new run and return its folder, by default a new one under `runs/`."""
    if not isinstance(config, Config):
        raise InputError(f"train needs a ppo_mx.Config, not {config!r}.")
    return train_recipe(Recipe(config), run_dir, callbacks, quiet)


def train_recipe(
    recipe: Recipe, run_dir: PathLike | None, callbacks: Sequence[Callback] = (), quiet: bool = False
) -> Path:
    references.refuse_training_on_import()
    recipe = recipe.settled()
    folder = RunFolder(default_run_dir(recipe.config) if run_dir is None else run_dir)
    folder.refuse_to_overwrite()
    return launch(Job(recipe, folder, False, quiet, describe_process()), _checked(callbacks))


def resume(
    run_dir: PathLike,
    *,
    total_steps: float | None = None,
    workers: int | None = None,
    threads: int | None = None,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
) -> Path:
    """Go on from a run's last whole checkpoint. The settings that are given replace the saved ones."""
    references.refuse_training_on_import()
    folder = RunFolder(run_dir)
    changes: dict[str, Any] = {"total_steps": total_steps, "workers": workers, "threads": threads}
    recipe = folder.read_recipe().replace(**{name: value for name, value in changes.items() if value is not None})
    return launch(Job(recipe.settled(), folder, True, quiet, describe_process()), _checked(callbacks))


def load(run_dir: PathLike, *, checkpoint: Literal["latest", "best"] = "latest", seed: int | None = None) -> Policy:
    """The policy of a run folder, or of one `policy.safetensors`. `seed` fixes its sampled actions.

    A run that has its own block or config class imports the module that defines it.
    """
    saved = load_agent(run_dir, checkpoint)
    return Policy(saved.agent, saved.step, seed)


def _checked(callbacks: Sequence[Callback]) -> Sequence[Callback]:
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError(f"callbacks must be a list of functions, not {callbacks!r}.")
    return callbacks
