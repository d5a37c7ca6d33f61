"""What a run says at its start: what it has guessed, and what it cannot promise."""

from collections.abc import Mapping
from typing import Any

from ppo_mx.algorithm import architecture
from ppo_mx.algorithm.agent import Agent
from ppo_mx.arrays import OBSERVATIONS
from ppo_mx.config import references
from ppo_mx.config.experiment import Experiment
from ppo_mx.envs.probe import EnvDescription
from ppo_mx.messages import say
from ppo_mx.run_folder.folder import RunFolder

AFFECT_ROUNDING = ("precision", "threads", "workers", "versions")


def describe_network(agent: Agent) -> str:
    config, codec = agent.config, agent.spaces.observations
    convolutions = architecture.convolutions_by_part(config, codec)
    kind = "small conv" if architecture.SMALL_CONVOLUTIONS in convolutions.values() else "conv"
    kind = kind if any(convolutions.values()) else "mlp"
    kind = references.display_name(config.network_factory) if config.network_factory else kind
    if agent.has_memory:
        kind += " with memory" if config.memory == "none" else f" with {config.memory}"

    def described(name: str) -> str:
        scale = architecture.input_scale(config.observation_scale, codec, name)
        scaling = "unscaled" if scale == 1 else f"divided by {1 / scale:g}"
        scaling = "standardised" if name in agent.normalizers else "as it is" if config.network_factory else scaling
        part = "" if name == OBSERVATIONS else f"{name.partition('.')[2]} "
        return f"{part}{codec.shapes[name]} {codec.dtypes[name]}, {scaling}"

    return f"{kind} on {'; '.join(map(described, codec.shapes))}"


def doubts_about_exactness(
    folder: RunFolder, start: Mapping[str, Any], env: EnvDescription, unsaved_state: list[str]
) -> list[str]:
    """Why a resumed run may differ from one left alone."""
    doubts = [
        f"Fresh episodes begin, since {reason}. All else goes on from the checkpoint."
        for reason in start["fresh_episodes"]
    ]
    if env.unknown_classes:
        doubts.append(
            f"The resume is exact only if {' and '.join(env.unknown_classes)} can forget each episode at its end. "
            "A class with state_dict() and load_state_dict(state) has its state saved."
        )
    doubts += [
        f"The resume may not be exact: {name} changed a variable that checkpoints cannot save. Keep it in `state`."
        for name in unsaved_state
    ]
    for last in folder.starts()[-1:]:
        if files := [
            name for name, digest in start["data"].items() if last.get("data", {}).get(name, digest) != digest
        ]:
            doubts.append(f"{' and '.join(files)} has changed, so the run goes on with other data.")
        changed = [name for name in AFFECT_ROUNDING if last.get(name) != start[name]]
        if changed := changed + ["CPU"] * (start["hardware"]["cpu"] not in str(last.get("hardware"))):
            doubts.append(f"With other {' and '.join(changed)}, the run goes on but not bit for bit.")
    return doubts


def announce(experiment: Experiment, folder: RunFolder, start: Mapping[str, Any]) -> None:
    config = experiment.config
    action = f"Resuming at step {start['step']:,}:" if start["step"] else "Training"
    say(
        f"{action} {start['env']}{config._env_details()} in {folder.path}: {start['network']} "
        f"({config.device}, {start['precision']}, workers {start['workers']}, threads {start['threads']})"
    )
    for doubt in start["doubts"]:
        say(doubt)
    if start["changed_settings"]:
        say(f"From here on, the run has {'; '.join(start['changed_settings'])}.")


def warn_of_unsaved_code(experiment: Experiment) -> None:
    if names := [references.display_name(reference) for reference in experiment.unsaved_references()]:
        say(
            f"No file holds {', '.join(names)}, so the run cannot save that code. Its policy loads anywhere. "
            "To resume it from another process, call ppo_mx.resume(run, code=config)."
        )


def announce_code(experiment: Experiment) -> None:
    if experiment.code.files:
        say(f"Running the run's own code: {', '.join(experiment.code.files)}.")
    for path in experiment.code.changed_paths():
        say(f"{path} has changed, and the run uses its own copy. To take the change, add --current-code.")
