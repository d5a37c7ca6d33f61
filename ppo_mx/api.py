"""The package's entry points. They import MXNet only when they need it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from ppo_mx.analysis.runs import Run
from ppo_mx.config import Config
from ppo_mx.config.experiment import Experiment
from ppo_mx.config.references import display_name
from ppo_mx.config.user_code import refuse_training_on_import
from ppo_mx.errors import InputError
from ppo_mx.messages import say
from ppo_mx.parallel.ranks import job_ranks, speaks_for_job
from ppo_mx.policy import Policy
from ppo_mx.run.callbacks import Callback, checked_callbacks
from ppo_mx.run.identity import probed, refuse_other_run
from ppo_mx.run.job import Job
from ppo_mx.run.launch import launch
from ppo_mx.run_folder.folder import PathLike, RunFolder, default_run_dir
from ppo_mx.run_folder.provenance import describe_process

Checkpoint = Literal["latest", "best"]
Code = Config | Literal["saved", "current"]


def train(
    config: Config,
    run_dir: PathLike | None = None,
    *,
    resume: bool = False,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
) -> Path:
    """Train a new run, and return its folder.

    Args:
        config: The settings.
        run_dir: The folder to make. By default a new one under `runs/`.
        resume: If `run_dir` holds a run of the same settings and code, go on with it.
        callbacks: Functions that get an `Iteration` after every update.
        quiet: Print no progress.
    """
    if not isinstance(config, Config):
        raise InputError(f"train needs a ppo_mx.Config, not {config!r}.")
    return train_experiment(Experiment(config), run_dir, resume, callbacks, quiet)


def train_experiment(
    experiment: Experiment,
    run_dir: PathLike | None,
    resume: bool = False,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
) -> Path:
    refuse_training_on_import()
    with job_ranks().sync_errors():
        experiment, config = experiment.validated(), experiment.config
        if resume and run_dir is None:
            raise InputError("--resume needs --run-dir, which names the run to start or to go on with.")
        folder = RunFolder(default_run_dir(_task_name(config), config.seed) if run_dir is None else run_dir)
        if resume := resume and folder.holds_run:
            refuse_other_run(folder, probed(experiment)[0], "--run-dir")
            experiment = folder.read_experiment(supplied=config).replace(workers=config.workers, threads=config.threads)
        else:
            folder.refuse_to_overwrite()
        is_finished = resume and Run.read(folder).is_finished
    if all(job_ranks().gather(is_finished)):
        if speaks_for_job() and not quiet:
            say(f"{folder.path} is finished.")
        return folder.path
    return launch(Job(experiment, folder, resume, quiet, describe_process()), checked_callbacks(callbacks))


def resume(
    run_dir: PathLike,
    *,
    total_steps: float | None = None,
    workers: int | None = None,
    threads: int | None = None,
    code: Code = "saved",
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
) -> Path:
    """Go on from a run's last whole checkpoint, and return its folder.

    Args:
        run_dir: The run's folder.
        total_steps: A new end. Schedules with no duration of their own stretch to it.
        workers: A new number of MPI processes.
        threads: A new number of threads for each.
        code: `"saved"` runs the run's copies of your files, and `"current"` the files as they are now.
            A config supplies code that no file holds, such as a notebook's.
        callbacks: Functions that get an `Iteration` after every update.
        quiet: Print no progress.
    """
    refuse_training_on_import()
    folder = RunFolder(run_dir)
    changes = _given(total_steps=total_steps, workers=workers, threads=threads)
    with job_ranks().sync_errors():
        experiment = folder.read_experiment(*_read_code(code)).replace(**changes).validated()
    return launch(Job(experiment, folder, True, quiet, describe_process()), checked_callbacks(callbacks))


def load(run_dir: PathLike, *, checkpoint: Checkpoint = "latest", seed: int | None = None) -> Policy:
    """Load a trained policy, on the CPU in float32. None of the run's own code is imported.

    Args:
        run_dir: A run's folder, or one `policy.safetensors`.
        checkpoint: The latest weights, or those that scored best in the run's own evaluations.
        seed: Fixes the sampled actions.
    """
    from ppo_mx.run.saved import load_agent

    saved = load_agent(run_dir, checkpoint)
    return Policy(saved.agent, saved.step, seed, lambda: saved.experiment().config.replace(device="cpu"))


def evaluate(
    run_dir: PathLike,
    *,
    episodes: int | None = None,
    seed: int | None = None,
    deterministic: bool | None = None,
    max_steps: int | None = None,
    checkpoint: Checkpoint = "latest",
    code: Code = "saved",
    **settings: Any,
) -> dict[str, Any]:
    """Score a run's policy on whole episodes, and keep the score in its folder.

    Args:
        run_dir: A run's folder, or one `policy.safetensors`.
        episodes: How many to play. By default the run's `eval_episodes`.
        seed: Picks the episodes and the sampled actions. By default the run's.
        deterministic: Take the most likely action. By default the run's `eval_deterministic`.
        max_steps: Cut an episode here. By default the run's `eval_max_steps`.
        checkpoint: As in `load`.
        code: As in `resume`.
        **settings: Settings to change for this call. `env_kwargs` are added to the run's.

    Returns:
        The dict that `ppo-mx evaluate --json` prints. Returns are sums of the env's raw rewards.
    """
    from ppo_mx.run.saved import load_agent

    changes = _given(eval_episodes=episodes, seed=seed, eval_deterministic=deterministic, eval_max_steps=max_steps)
    return load_agent(run_dir, checkpoint, *_read_code(code)).evaluate(**settings | changes)


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _read_code(code: Code) -> tuple[bool, Config | None]:
    """Whether to take the files as they are now, and a config that supplies code."""
    if not isinstance(code, Config) and code not in ("saved", "current"):
        raise InputError(f'code must be "saved", "current" or a ppo_mx.Config, not {code!r}.')
    return code == "current", code if isinstance(code, Config) else None


def _task_name(config: Config) -> str:
    """A factory may ignore `env`, whose default would then name the wrong task."""
    return display_name(config.env_factory) if config.env_factory and config.env == Config.env else config.env
