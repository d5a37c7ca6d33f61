"""Setting up a new or resumed run on each rank. All that can be refused without training is refused here."""

import dataclasses
import json
import re
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any

from ppo_mx import seeds, trees
from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.collector import plan_envs
from ppo_mx.algorithm.minibatches import minibatch_count
from ppo_mx.algorithm.ppo import PPO
from ppo_mx.config import Config
from ppo_mx.config.constants import NO_LITERAL
from ppo_mx.config.experiment import compare_with_training
from ppo_mx.config.references import UNSAVED
from ppo_mx.config.schedules import Schedule
from ppo_mx.envs.open import open_envs
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError, require_extra, say
from ppo_mx.parallel import hardware
from ppo_mx.parallel.ranks import Ranks
from ppo_mx.run import announcement
from ppo_mx.run.callbacks import Callback, checked_callbacks
from ppo_mx.run.evaluation import refuse_unusable_epsilon
from ppo_mx.run.initial_policy import read_initial_policy, take_initial_policy
from ppo_mx.run.interrupts import Interrupts
from ppo_mx.run.loop import Checkpoint, TrainingLoop
from ppo_mx.run.planning import RunPlan, TrainingJob, describe_difference, plan_run
from ppo_mx.run_folder.checkpoints import POLICY, TRAINING
from ppo_mx.run_folder.folder import CONFIG, RunFolder
from ppo_mx.run_folder.record import RunRecord
from ppo_mx.run_folder.trackers import chosen_trackers
from ppo_mx.runtime import Runtime, open_runtime, workload
from ppo_mx.runtime.model import Model

OBJECT_ID = re.compile(rf"({UNSAVED}[^#]*#|{NO_LITERAL} )\w+")
COLLECTIVE_SETTINGS = ("eval_interval", "eval_episodes", "checkpoint_interval", "info_keys")


@dataclass(frozen=True)
class Beginning:
    """What a run is, and what it starts from."""

    plan: RunPlan
    spaces: Spaces
    checkpoint: Checkpoint | None
    initial_policy: dict[str, Any] | None
    """That of `init_from`, if there is no checkpoint yet."""
    edits: list[str]
    """How the settings differ from the checkpoint's."""


def run_job(job: TrainingJob, ranks: Ranks, passed_callbacks: Sequence[Callback] = ()) -> None:
    """Set up the run on this rank, and train it to its end."""
    ranks_on_host = ranks.on_this_host()
    interrupts = Interrupts()
    with job.experiment.code.importable(), ranks.own_cores() as cores, ExitStack() as cleanup:
        with ranks.sync_errors():
            if job.resuming and ranks.is_leader:
                cleanup.enter_context(job.folder.lock())
        with ranks.sync_errors():
            beginning = _find_beginning(job, ranks, len(ranks_on_host) / ranks.count)
            plan = beginning.plan
            config = plan.experiment.config
            callbacks = checked_callbacks(getattr(plan.experiment.import_module(), "callbacks", ()))
        _refuse_disagreement(ranks, plan, beginning.checkpoint)
        spaces = ranks.gather(beginning.spaces)[0]

        with ranks.sync_errors():
            _refuse_unusable(plan, ranks)
            env_threads = config.threads or hardware.thread_budget(cores)
            env_plan = plan_envs(config, ranks, env_threads, spaces, beginning.checkpoint is None)
            cleanup.enter_context(plan.experiment.code.in_use())
            with hardware.limited_threads(1):
                agent = _build_agent(beginning, spaces, ranks_on_host.index(ranks.index))
            threads = config.threads or min(_useful_threads(agent, ranks), hardware.thread_budget(cores))
            cleanup.enter_context(hardware.limited_threads(threads))
            precision = _choose_precision(config, agent.model, _earlier_precision(job, beginning))
            runtime = _training_runtime(agent, precision)
            _refuse_oversized_buffer(agent, beginning, len(ranks_on_host) / ranks.count)
            envs = cleanup.enter_context(closing(open_envs(plan.experiment, env_plan)))
            ppo = PPO(agent, envs, runtime, ranks, interrupts.is_stopping)
            fresh_episodes = _start_or_restore(ppo, beginning)

        if ppo.step >= config.total_steps or ppo.has_reached_target():
            with ranks.sync_errors():
                if ranks.is_leader:
                    _mark_finished(job, plan, ppo.step)
            return

        start = {
            "step": ppo.step,
            "resumed": job.resuming,
            "fresh_episodes": sorted(set(ranks.concatenate(fresh_episodes))),
            "changed_settings": beginning.edits,
            "env": config._suite.env_name(plan.env.name),
            "network": announcement.describe_network(agent),
            "precision": precision,
            "threads": threads,
            "workers": ranks.count,
            "doubts": [],
            **job.provenance,
        }
        with ranks.sync_errors():
            _refuse_steps_at_zero_rate(config)
            if ranks.is_leader:
                plan = dataclasses.replace(plan, record=_record_start(job, plan, start))
        cleanup.enter_context(interrupts.listening())
        if ranks.is_leader and not job.quiet:
            announcement.announce_start(plan.experiment, job.folder, start)
        earlier_seconds = beginning.checkpoint.training["wall_seconds"] if beginning.checkpoint else 0.0
        del beginning  # Its checkpoint may hold large buffers.
        TrainingLoop(ppo, plan, job, interrupts, callbacks, passed_callbacks, earlier_seconds).run()


def _find_beginning(job: TrainingJob, ranks: Ranks, share_on_host: float) -> Beginning:
    """Read any checkpoint, try out the env, and read any policy of `init_from`."""
    experiment = job.experiment
    checkpoint = None
    if job.resuming:
        checkpoint = _read_checkpoint(job.folder)
        if ranks.is_leader and not job.quiet and experiment.code.changed_paths():
            announcement.announce_code(experiment)  # before the saved copy can crash again
    if checkpoint:
        source = str(job.folder.path / CONFIG)
        edits = compare_with_training(checkpoint.policy, experiment.to_data(), source, ["optimizer"])
        saved_spaces = Spaces.from_state(checkpoint.policy["spaces"], experiment.config)
        plan = plan_run(experiment, saved_spaces, share_on_host, is_new_run=False)
        return Beginning(plan, plan.env.spaces, checkpoint, None, edits)
    plan = plan_run(experiment, None, share_on_host, is_new_run=not job.resuming)
    if experiment.config.init_from:
        initial_policy, spaces = read_initial_policy(plan.experiment, plan.env.spaces)
        return Beginning(plan, spaces, None, initial_policy, [])
    return Beginning(plan, plan.env.spaces, None, None, [])


def _build_agent(beginning: Beginning, spaces: Spaces, local_rank: int) -> Agent:
    """Return an agent with its first weights."""
    config = beginning.plan.experiment.config
    pads_images = True
    if beginning.checkpoint:
        pads_images = beginning.checkpoint.policy["pads_images"]
    elif beginning.initial_policy:
        pads_images = beginning.initial_policy["pads_images"]
    agent = Agent(config, spaces, local_rank=local_rank, pads_images=pads_images)
    agent.model.initialize(seeds.integer_seed(config.seed, seeds.Stream.WEIGHTS))
    agent.check_network()
    return agent


def _training_runtime(agent: Agent, precision: str) -> Runtime:
    if precision == "bfloat16":
        return open_runtime(agent.model, bfloat16=True)
    return agent.runtime


def _read_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """Return the last whole checkpoint, or None if the run has not made one."""
    if folder.holds_only_policies:
        raise InputError(f"{folder.path} holds only a policy, with no {TRAINING} to resume from.")
    steps = folder.checkpoints.steps()
    if not steps:
        return None
    return Checkpoint(*folder.checkpoints.read_first_whole(steps[::-1], (POLICY, TRAINING)))


def _start_or_restore(ppo: PPO, beginning: Beginning) -> list[str]:
    """Put the agent and the envs into their first state. Return why any saved episodes had to begin afresh."""
    if beginning.checkpoint:
        ppo.agent.restore(beginning.checkpoint.policy)
        return ppo.restore(beginning.checkpoint.training)
    if beginning.initial_policy:
        take_initial_policy(ppo.agent, beginning.initial_policy)
    ppo.start()
    return []


def _record_start(job: TrainingJob, plan: RunPlan, start: dict[str, Any]) -> RunRecord:
    """Return the run's record with this start added, whose doubts are filled in."""
    record = plan.record
    if job.resuming:
        job.folder.set_aside_damaged_record(start["step"])
        earlier = job.folder.read_record()
        if start["step"]:
            start["doubts"] = announcement.doubts_about_exactness(plan, earlier.rewound(start["step"]), start)
        record = earlier.continued(record, start["step"])
    return dataclasses.replace(record, starts=[*record.starts, start])


def _mark_finished(job: TrainingJob, plan: RunPlan, step: int) -> None:
    """Record that a resume has found nothing left to train, as when an extension has been set back."""
    folder = job.folder
    config = plan.experiment.config
    record = folder.read_record()
    if record.status != "finished":
        record = record.rewound(step)
        if record.differences(plan.record):  # as when total_steps has been lowered
            record = record.continued(plan.record, step)
        folder.write_record(dataclasses.replace(record, status="finished", error=None, step=step))
        folder.write_experiment(plan.experiment.to_data(), plan.experiment.code)
    if not job.quiet:
        goal = "total_steps" if step >= config.total_steps else "target_return"
        say(f"{folder.path} is finished: at step {step:,} it has reached its {goal}.")


def _useful_threads(agent: Agent, ranks: Ranks) -> int:
    """Return how many threads this rank's part of a minibatch can keep busy."""
    config = agent.config
    samples = _rollout_samples(agent)
    rows = samples // minibatch_count(config, samples, length=1) // ranks.count
    return workload.useful_threads(rows * workload.all_multiply_adds(agent.model))


def _rollout_samples(agent: Agent) -> int:
    """Return the most samples that a rollout can have, over all ranks."""
    config = agent.config
    if config.paths:
        return config.paths * config.max_path_length * agent.spaces.rows_per_env
    return config.num_envs * config.horizon * agent.spaces.rows_per_env


def _earlier_precision(job: TrainingJob, beginning: Beginning) -> str | None:
    """Return the precision in which a resumed run began."""
    if beginning.checkpoint is None:
        return None
    with suppress(InputError, IndexError):  # The record may be damaged or lost.
        return job.folder.read_record().starts[0].get("precision")
    return None


def _choose_precision(config: Config, model: Model, earlier: str | None) -> str:
    """Return the setting's precision. For auto it is the run's earlier one, or else the faster one on this CPU."""
    flags = hardware.cpu_flags() if config.device == "cpu" else set()
    if config.precision == "bfloat16" and "avx512bw" not in flags:
        raise InputError("precision bfloat16 needs a CPU with AVX-512. Use --precision float32.")
    if config.precision != "auto":
        return config.precision
    if "avx512_bf16" not in flags or config.eager:
        return "float32"
    if earlier:
        return earlier
    if workload.gains_from_bfloat16(model):
        return "bfloat16"
    return "float32"


def _refuse_unusable(plan: RunPlan, ranks: Ranks) -> None:
    config = plan.experiment.config
    for tracker in chosen_trackers(config):
        require_extra(tracker, f"The tracker {tracker}")
    if config.eager and ranks.count > 1:
        raise InputError("eager runs in one process, so it cannot be used under mpiexec.")
    refuse_unusable_epsilon(config, plan.env.spaces)
    trees.encode(plan.env.env_state, "env_state")  # It raises if a checkpoint cannot hold that state.


def _refuse_oversized_buffer(agent: Agent, beginning: Beginning, share_on_host: float) -> None:
    """Refuse a new run whose auxiliary phase would keep more samples than fit in memory."""
    config = agent.config
    if not config.auxiliary_interval or beginning.checkpoint:  # A checkpoint's samples are in memory already.
        return
    samples = min(config.auxiliary_interval * _rollout_samples(agent), config.total_steps)
    sample_bytes = sum(array.nbytes for array in agent.blank_inputs(1).values())
    hardware.refuse_oversized(
        samples * sample_bytes * share_on_host,
        f"Lower auxiliary_interval: its buffer of {config.auxiliary_interval:,} rollouts",
    )


def _refuse_steps_at_zero_rate(config: Config) -> None:
    rate = config.learning_rate
    if not (isinstance(rate, Schedule) and rate.duration and rate.end == 0):
        return
    if config.total_steps > rate.duration + config.num_envs * config.horizon:
        raise InputError(
            f"The learning rate falls to 0 at step {rate.duration:,}, so nothing would be learned from there to "
            f"{config.total_steps:,}. Give learning_rate a longer schedule, with its flag or, to resume, in {CONFIG}."
        )


def _refuse_disagreement(ranks: Ranks, plan: RunPlan, checkpoint: Checkpoint | None) -> None:
    """Refuse to train unless all ranks have the same record and checkpoint. Hosts may see different files."""
    if ranks.count == 1:
        return
    facts: dict[str, Any] = {"a checkpoint at step": None, "the weights": None}
    if checkpoint:
        facts["a checkpoint at step"] = checkpoint.policy["step"]
        facts["the weights"] = trees.checksum("", checkpoint.policy["weights"])[:8]
    # Under mpiexec each rank has objects of its own, and so other ids for what no file holds.
    as_text = json.dumps(plan.record.current_facts())
    facts |= json.loads(OBJECT_ID.sub(r"\1", as_text))
    # The ranks must also evaluate and save at the same steps.
    facts |= {name: getattr(plan.experiment.config, name) for name in COLLECTIVE_SETTINGS}
    leaders, *others = ranks.gather(facts)
    for rank, theirs in enumerate(others, 1):
        for name, value in leaders.items():
            if theirs.get(name, value) != value:
                difference = describe_difference(name, theirs[name], value)
                message = f"Compared with worker 0, worker {rank} has {difference}."
                raise ranks.shared(InputError(f"{message} Every host must see the same run folder and the same files."))
