"""Setting up a new or resumed run. All that can be refused without training is refused here."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from ppo_mx import seeds, trees
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.ppo import PPO
from ppo_mx.config import Config
from ppo_mx.config.changes import compare_with_training
from ppo_mx.config.experiment import Experiment
from ppo_mx.config.schedules import Schedule
from ppo_mx.envs.open import open_envs
from ppo_mx.envs.probe import EnvDescription, probe_env
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError
from ppo_mx.extras import require_extra
from ppo_mx.messages import say
from ppo_mx.parallel.hardware import limited_threads, thread_budget
from ppo_mx.parallel.ranks import Ranks
from ppo_mx.run import announcement, checks, resources
from ppo_mx.run.agreement import refuse_disagreement
from ppo_mx.run.callbacks import Callback, checked_callbacks
from ppo_mx.run.init_from import Source
from ppo_mx.run.interrupts import Interrupts
from ppo_mx.run.job import Job
from ppo_mx.run.loop import Loop
from ppo_mx.run.recorder import Recorder
from ppo_mx.run.trainer import Trainer, plan_envs
from ppo_mx.run_folder.checkpoints import POLICY, TRAINING
from ppo_mx.run_folder.folder import CONFIG
from ppo_mx.runtime import open_runtime

Checkpoint = list[dict[str, Any]]  # the policy and the training state; empty before the first


class Machine(NamedTuple):
    cores: int  # that this rank may keep busy
    local_rank: int  # among the ranks on this host


def run_job(job: Job, ranks: Ranks, passed_callbacks: Sequence[Callback] = ()) -> None:
    experiment, folder, interrupts = job.experiment, job.folder, Interrupts()
    speaks, neighbours = ranks.is_leader and not job.quiet, ranks.on_this_host()
    with job.experiment.code.in_use(), ranks.own_cores() as cores, ExitStack() as cleanup:
        with ranks.sync_errors():
            if job.resuming and ranks.is_leader:
                cleanup.enter_context(folder.lock())
        with ranks.sync_errors():
            checkpoint, edits = _read_checkpoint(job) if job.resuming else ([], [])
            if job.resuming and speaks and experiment.code.changed_paths():
                announcement.announce_code(experiment)  # before the saved copy can crash again
            saved = Spaces.from_state(checkpoint[0]["spaces"], experiment.config) if checkpoint else None
            env = probe_env(experiment, saved, len(neighbours) / ranks.count, is_new_run=not job.resuming)
            source = Source(experiment, env.spaces) if experiment.config.init_from and not checkpoint else None
            callbacks = checked_callbacks(getattr(experiment.import_module(), "callbacks", ()))
        refuse_disagreement(ranks, experiment, checkpoint, env.data, source.checksum if source else None)
        spaces = ranks.gather(source.spaces if source else env.spaces)[0]
        with ranks.sync_errors():
            machine = Machine(cores, neighbours.index(ranks.index))
            trainer, chosen = _build_trainer(
                experiment, env, spaces, not checkpoint, ranks, machine, interrupts, cleanup
            )
            fresh_reasons = _restore(trainer, checkpoint) if checkpoint else _start(trainer, source)
        config, step = experiment.config, trainer.episodes.step
        if step >= config.total_steps or trainer.episodes.has_reached(config.target_return):
            if speaks:
                goal = "total_steps" if step >= config.total_steps else "target_return"
                say(f"{folder.path} is finished: at step {step:,} it has reached its {goal}.")
            return
        with ranks.sync_errors():
            _refuse_idle_steps(config)

        start = {"step": step, "resumed": job.resuming, "fresh_episodes": sorted(set(ranks.concatenate(fresh_reasons)))}
        start |= {"code": experiment.code.digest, "changed_settings": edits, **chosen, **job.provenance}
        start |= {"data": env.data} | ({"init_from": source.checksum} if source else {})
        cleanup.enter_context(interrupts.listening())
        if ranks.is_leader:
            start["doubts"] = (
                announcement.doubts_about_exactness(folder, start, env, trainer.unsaved_state()) if step else []
            )
        if speaks:
            announcement.announce(experiment, folder, start)

        def open_recorder() -> Recorder:
            if not job.resuming:
                cleanup.enter_context(folder.lock())
                folder.refuse_to_overwrite()
                announcement.warn_of_unsaved_code(experiment)
            folder.write_experiment(experiment.to_data(), experiment.code)
            folder.record_start(start)
            return cleanup.enter_context(closing(Recorder(folder, experiment, step, job.quiet)))

        earlier_seconds = checkpoint[1]["wall_seconds"] if checkpoint else 0.0
        checkpoint.clear()
        Loop(trainer, job, env, open_recorder, ranks, interrupts, callbacks, passed_callbacks, earlier_seconds).run()


def _refuse_idle_steps(config: Config) -> None:
    rate, rollout = config.learning_rate, config.num_envs * config.horizon
    if isinstance(rate, Schedule) and rate.duration and not rate.end and config.total_steps > rate.duration + rollout:
        raise InputError(
            f"The learning rate falls to 0 at step {rate.duration:,}, so nothing would be learned from there to "
            f"{config.total_steps:,}. Give learning_rate a longer schedule: as a flag, or for a resume in {CONFIG}."
        )


def _read_checkpoint(job: Job) -> tuple[Checkpoint, list[str]]:
    """Also how the settings have been edited since."""
    checkpoints = job.folder.checkpoints
    if not (steps := checkpoints.steps()[::-1]):
        return [], []
    if not any((checkpoints.path(step) / TRAINING).exists() for step in steps):
        raise InputError(f"{job.folder.path} holds only a policy, with no {TRAINING} to resume from.")
    checkpoint = checkpoints.read_first_whole(steps, (POLICY, TRAINING))
    source = str(job.folder.path / CONFIG)
    return checkpoint, compare_with_training(checkpoint[0], job.experiment.to_data(), source, ["optimizer"])


def _build_trainer(
    experiment: Experiment,
    env: EnvDescription,
    spaces: Spaces,
    is_new_run: bool,
    ranks: Ranks,
    machine: Machine,
    interrupts: Interrupts,
    cleanup: ExitStack,
) -> tuple[Trainer, dict[str, Any]]:
    config = experiment.config
    if config.tensorboard:
        require_extra("tensorboard", "tensorboard")
    if config.eager and ranks.count > 1:
        raise InputError("eager runs in one process, and not under mpiexec.")
    trees.encode(env.env_state, "env_state")
    precision = resources.choose_precision(config, spaces.observations)
    threads = config.threads or resources.choose_threads(spaces.observations, machine.cores)
    plan = plan_envs(config, ranks, config.threads or thread_budget(machine.cores), spaces, is_new_run)
    cleanup.enter_context(limited_threads(threads))
    agent = Agent(config, spaces, local_rank=machine.local_rank)
    agent.model.initialize(seeds.integer_seed(config.seed, seeds.Stream.WEIGHTS))
    checks.check_network(agent)
    envs = cleanup.enter_context(closing(open_envs(experiment, plan)))
    runtime = open_runtime(agent.model, bfloat16=True) if precision == "bfloat16" else agent.runtime
    trainer = Trainer(PPO(agent, envs, runtime, ranks, interrupts.is_stopping))
    chosen = {
        "env": config._env_name(env.name),
        "network": announcement.describe_network(agent),
        "precision": precision,
    }
    return trainer, chosen | {"threads": threads, "workers": ranks.count}


def _start(trainer: Trainer, source: Source | None) -> list[str]:
    if source:
        source.copy_to(trainer.agent)
    trainer.ppo.collector.start()
    return []


def _restore(trainer: Trainer, checkpoint: Checkpoint) -> list[str]:
    """Return why any episodes had to begin afresh."""
    policy, training = checkpoint
    trainer.agent.restore(policy)
    return trainer.restore(training)
