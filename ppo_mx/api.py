"""The package's entry points. They import MXNet only when they need it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from ppo_mx.config import Config, references
from ppo_mx.config.experiment import Experiment
from ppo_mx.config.user_code import UserCode, refuse_training_on_import
from ppo_mx.errors import InputError, say
from ppo_mx.parallel.children import Child
from ppo_mx.parallel.ranks import job_ranks, launched_ranks, speaks_for_job
from ppo_mx.policy import Policy
from ppo_mx.run.announcement import describe_process
from ppo_mx.run.callbacks import Callback, checked_callbacks
from ppo_mx.run.launch import launch, wait_for_training
from ppo_mx.run.planning import TrainingJob, may_hold_data, plan_run
from ppo_mx.run_folder.folder import PathLike, RunFolder, default_run_dir

CheckpointChoice = Literal["latest", "best"]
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
        resume: If `run_dir` holds a run of the same method, task and seed, resume it.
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
    """Train as `train` does. The command calls this, since it also knows the hyperparameter module."""
    refuse_training_on_import()
    is_finished = False
    with job_ranks().sync_errors():
        experiment = experiment.validated()
        if resume and run_dir is None:
            raise InputError("--resume needs --run-dir, which names the run to start or resume.")
        if run_dir is None:
            run_dir = default_run_dir(_task_name(experiment.config), experiment.config.seed)
        folder = RunFolder(run_dir)
        resuming = resume and folder.holds_run
        if resuming:
            plan_run(experiment, share_on_host=0, is_new_run=False).refuse_other_run(folder, "--run-dir")
            is_finished = folder.read_record().status == "finished"
        else:
            folder.refuse_to_overwrite()
    if all(job_ranks().gather(is_finished)):
        if speaks_for_job() and not quiet:
            say(f"{folder.path} is finished.")
        return folder.path
    return launch(TrainingJob(experiment, folder, resuming, quiet, describe_process()), checked_callbacks(callbacks))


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
    """Resume a run from its last complete checkpoint, and return its folder.

    Args:
        run_dir: The run's folder.
        total_steps: A new total. Schedules with no duration of their own are stretched to it.
        workers: A new number of MPI processes.
        threads: A new number of threads per worker.
        code: `"saved"` runs the run's copies of your files, and `"current"` the files as they are now.
            Pass a config to supply code that is not in a file, such as a notebook's.
        callbacks: Functions that get an `Iteration` after every update.
        quiet: Print no progress.
    """
    refuse_training_on_import()
    folder = RunFolder(run_dir)
    changes = _given(total_steps=total_steps, workers=workers, threads=threads)
    with job_ranks().sync_errors():
        current_code, supplied = _parse_code_choice(code)
        user_code = folder.read_code(current_code)
        needs_child = user_code.differs_from_loaded()
        if needs_child and (callbacks or launched_ranks() > 1):
            raise InputError(
                "This process has imported another version of the run's files, so the run needs a new process. "
                "That is not possible with a callbacks argument or under mpiexec. Resume before you import those files."
            )
    arguments = (folder, current_code, supplied, changes, quiet, describe_process())
    if needs_child:
        child = _call_in_child(user_code, folder.read_settings(), _resume_here, *arguments, ())
        return wait_for_training(child, folder)
    return _resume_here(*arguments, checked_callbacks(callbacks))


def _resume_here(
    folder: RunFolder,
    current_code: bool,
    supplied: Config | None,
    changes: dict[str, Any],
    quiet: bool,
    provenance: dict[str, Any],
    callbacks: Sequence[Callback],
) -> Path:
    with job_ranks().sync_errors():
        experiment = folder.read_experiment(current_code, supplied).replace(**changes).validated()
    return launch(TrainingJob(experiment, folder, True, quiet, provenance), callbacks)


def load(run_dir: PathLike, *, checkpoint: CheckpointChoice = "latest", seed: int | None = None) -> Policy:
    """Load a trained policy, on the CPU in float32. None of the run's own code is imported.

    Args:
        run_dir: A run's folder, or one `policy.safetensors`.
        checkpoint: The latest weights, or those that scored best in the run's own evaluations.
        seed: The random seed for sampled actions.
    """
    from ppo_mx.run.saved import load_agent

    saved = load_agent(run_dir, checkpoint)
    return Policy(saved.agent, saved.step, seed, saved)


def evaluate(
    run_dir: PathLike,
    *,
    episodes: int | None = None,
    seed: int | None = None,
    deterministic: bool | None = None,
    max_steps: int | None = None,
    checkpoint: CheckpointChoice = "latest",
    code: Code = "saved",
    **settings: Any,
) -> dict[str, Any]:
    """Score a run's policy on whole episodes, and save the score in its folder.

    Args:
        run_dir: A run's folder, or one `policy.safetensors`.
        episodes: The number of episodes. By default the run's `eval_episodes`.
        seed: The random seed for the episodes and the sampled actions. By default the run's.
        deterministic: Take the most likely action. By default the run's `eval_deterministic`.
        max_steps: Truncate an episode at this many steps. By default the run's `eval_max_steps`.
        checkpoint: As in `load`.
        code: As in `resume`.
        **settings: Settings to change for this call. `env_kwargs` are added to the run's.

    Returns:
        The dict that `ppo-mx evaluate --json` prints. Returns are sums of the env's raw rewards.
    """
    changes = _given(eval_episodes=episodes, seed=seed, eval_deterministic=deterministic, eval_max_steps=max_steps)
    return evaluate_with_changes(run_dir, checkpoint, code, settings | changes)


def evaluate_with_changes(run_dir: PathLike, checkpoint: str, code: Code, changes: dict[str, Any]) -> dict[str, Any]:
    """Evaluate as `evaluate` does, on the user's modules as a new process would have them."""
    from ppo_mx.run.saved import read_policy

    current_code, supplied = _parse_code_choice(code)
    source = read_policy(run_dir, checkpoint)
    user_code = source.code(current_code)
    holds_state = user_code.holds_state() or may_hold_data(user_code)
    arguments = (run_dir, checkpoint, current_code, supplied, changes)
    if user_code.differs_from_loaded() or (holds_state and not user_code.is_bound_to_process()):
        return _call_in_child(user_code, source.settings, _evaluate_here, *arguments).result()
    return _evaluate_here(*arguments)


def _evaluate_here(
    run_dir: PathLike, checkpoint: str, current_code: bool, supplied: Config | None, changes: dict[str, Any]
) -> dict[str, Any]:
    from ppo_mx.run.saved import load_agent

    return load_agent(run_dir, checkpoint, current_code, supplied).evaluate(**changes)


def _call_in_child(code: UserCode, settings: dict[str, Any], function: Callable[..., Any], *arguments: Any) -> Child:
    """Start a call in a new process, with the run's files and any of its code that only this process holds."""
    unsaved = {reference: target for reference, target in references.unsaved.items() if reference in str(settings)}
    return code.call_in_child(_call_with_unsaved, unsaved, function, *arguments)


def _call_with_unsaved(unsaved: dict[str, Any], function: Callable[..., Any], *arguments: Any) -> Any:
    references.unsaved.update(unsaved)
    return function(*arguments)


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _parse_code_choice(code: Code) -> tuple[bool, Config | None]:
    """Return whether to take the files as they are now, and any config that supplies code."""
    if isinstance(code, Config):
        return False, code
    if code not in ("saved", "current"):
        raise InputError(f'code must be "saved", "current" or a ppo_mx.Config, not {code!r}.')
    return code == "current", None


def _task_name(config: Config) -> str:
    """Return a name for a new folder. A factory may ignore `env`, whose default would then name the wrong task."""
    if config.env_factory and config.env == Config.env:
        return references.display_name(config.env_factory)
    return config.env
