"""Setting up a new or resumed run. All that can be refused is refused before the folder is written."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.ppo import Trainer, plan_envs
from ppo_mx.config.experiment import Recipe
from ppo_mx.config.schedules import value_at
from ppo_mx.envs.make import make_env
from ppo_mx.envs.open import open_envs
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError
from ppo_mx.extras import require_extra
from ppo_mx.messages import say
from ppo_mx.parallel.ranks import Ranks
from ppo_mx.run import resources
from ppo_mx.run.callbacks import Callback
from ppo_mx.run.interrupts import Interrupts
from ppo_mx.run.loop import Loop
from ppo_mx.run.recorder import Recorder
from ppo_mx.run_folder.checkpoints import POLICY, TRAINING
from ppo_mx.run_folder.folder import RunFolder


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    folder: RunFolder
    resuming: bool
    quiet: bool
    provenance: dict[str, Any]


def probe_spaces(recipe: Recipe) -> Spaces:
    with closing(make_env(recipe)) as env:
        return Spaces(env.observation_space, env.action_space, recipe.config)


def run_job(job: Job, ranks: Ranks, callbacks: Sequence[Callback] = ()) -> None:
    recipe, folder, config = job.recipe, job.folder, job.recipe.config
    on_host = resources.ranks_on_this_host(ranks)
    interrupts = Interrupts()
    with resources.own_cores(ranks), ExitStack() as cleanup:
        with ranks.together():
            if job.resuming and ranks.is_leader:
                cleanup.enter_context(folder.lock())
            trainer, chosen = _build_trainer(recipe, ranks, on_host, cleanup)
        with ranks.together():
            earlier_seconds, fresh_reasons = _restore_or_start(job, trainer)
            if not job.resuming:
                recipe = recipe.with_local_files()
            settings = recipe.to_data()
        step, fresh_reasons = trainer.tally.step, sorted(set(ranks.concatenate(fresh_reasons)))
        if step >= config.total_steps or trainer.tally.has_reached(config.target_return):
            if ranks.is_leader and not job.quiet:
                goal = "total_steps" if step >= config.total_steps else "target_return"
                say(f"{folder.path} is finished: at step {step:,} it has reached its {goal}.")
            return

        cleanup.enter_context(interrupts.listening())
        recorder = None
        with ranks.together():
            if ranks.is_leader:
                if not job.resuming:
                    cleanup.enter_context(folder.lock())
                    folder.refuse_to_overwrite()
                    folder.copy_modules(recipe.files)
                folder.write_settings(settings)
                start = {"step": step, "resumed": job.resuming, "fresh_episodes": fresh_reasons, **chosen}
                folder.record_start(start | job.provenance)
                if not job.quiet:
                    _announce(job, start)
                recorder = cleanup.enter_context(closing(Recorder(folder, config, settings, step, job.quiet)))
        Loop(trainer, recipe, settings, folder, recorder, ranks, interrupts, callbacks, earlier_seconds).run()


def _build_trainer(recipe: Recipe, ranks: Ranks, on_host: int, cleanup: ExitStack) -> tuple[Trainer, dict[str, Any]]:
    config = recipe.config
    if config.tensorboard:
        require_extra("tensorboard", "tensorboard")
    spaces = probe_spaces(recipe)
    resources.refuse_oversized_rollout(config, spaces.observations, on_host / ranks.count)
    precision = resources.choose_precision(config, spaces.observations)
    threads = resources.choose_threads(config, spaces.observations)
    plan = plan_envs(config, ranks, threads)
    agent = Agent(config, spaces, ranks.index)
    cleanup.enter_context(resources.limited_threads(threads))
    envs = cleanup.enter_context(closing(open_envs(recipe, plan)))
    spaces.check_same(envs.spaces)
    trainer = Trainer(agent, envs, precision == "bfloat16", ranks)
    return trainer, {"precision": precision, "threads": threads, "workers": ranks.count}


def _restore_or_start(job: Job, trainer: Trainer) -> tuple[float, list[str]]:
    """The seconds trained so far, and why any episodes had to begin afresh."""
    checkpoints = job.folder.checkpoints
    steps = checkpoints.steps()[::-1] if job.resuming else []
    if not steps:
        trainer.start()
        return 0.0, []
    if not any((checkpoints.path(step) / TRAINING).exists() for step in steps):
        raise InputError(f"{job.folder.path} holds only a policy, with no {TRAINING} to resume from.")
    policy, training = checkpoints.read_first_whole(steps, (POLICY, TRAINING))
    Spaces.from_state(policy["spaces"], trainer.config).check_same(trainer.agent.spaces)
    trainer.agent.restore(policy)
    return training["wall_seconds"], trainer.restore(training)


def _announce(job: Job, start: dict[str, Any]) -> None:
    config = job.recipe.config
    action = f"Resuming at step {start['step']:,}:" if job.resuming else "Training"
    say(
        f"{action} {config._env_summary()} in {job.folder.path} "
        f"({config.device}, {start['precision']}, workers {start['workers']}, threads {start['threads']})"
    )
    for reason in start["fresh_episodes"]:
        say(f"Fresh episodes begin, since {reason}. All else goes on from the checkpoint.")
    if value_at(config.learning_rate, start["step"], config.total_steps) == 0 and job.resuming:
        say("The learning rate has fallen to 0, so nothing more is learned. Edit learning_rate in config.json.")
