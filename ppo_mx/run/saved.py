"""An agent as a policy file holds it. Loading one imports none of the user's code."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppo_mx import seeds
from ppo_mx.algorithm.agent import Agent
from ppo_mx.backend.engine import context
from ppo_mx.backend.model import Model
from ppo_mx.config import Config, references
from ppo_mx.config.experiment import CODE_KEYS, Experiment, base_config, saved_code, with_defaults
from ppo_mx.config.kinds import as_typed
from ppo_mx.config.rules import FIXED_BY_TRAINING, INCIDENTAL, SHAPES_THE_ACTIONS
from ppo_mx.envs.open import evaluates_natively
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError
from ppo_mx.messages import say
from ppo_mx.parallel.hardware import limited_threads
from ppo_mx.run.evaluation import evaluate
from ppo_mx.run.progress import EvaluationProgress
from ppo_mx.run.resources import choose_threads
from ppo_mx.run_folder import archive
from ppo_mx.run_folder.folder import CONFIG, MODULES, PathLike, RunFolder


def layout_of_format_1(policy: Mapping[str, Any]) -> dict[str, str]:
    """Format 1 made one vector of a nested observation, and of a Box with four axes."""
    space = policy["spaces"]["observation"]
    was_flat = policy["format"] == 1 and ("parts" in space or (space["kind"] == "Box" and space["low"].ndim == 4))
    return {"picture_layout": "flat"} if was_flat else {}


def trained_settings(policy: Mapping[str, Any]) -> dict[str, Any]:
    return with_defaults(policy["config"] | layout_of_format_1(policy))


def _refuse_changes(names: Iterable[str], trained: Mapping[str, Any], now: Mapping[str, Any], source: str) -> None:
    def shown(value: Any) -> str:  # Code that no file holds may be handed in anew.
        return references.display_name(value) if references.UNSAVED in str(value) else as_typed(value)

    for name in names:
        if trained[name] != now[name] and not (references.UNSAVED in str(trained[name]) and now[name]):
            raise InputError(
                f"{source} has {name} {shown(now[name])}, but the policy was trained with {shown(trained[name])}. "
                "That would be another policy."
            )


def compare_with_training(
    policy: Mapping[str, Any], settings: Mapping[str, Any], source: str, also_fixed: Iterable[str] = ()
) -> list[str]:
    """Refuse settings that do not fit the policy, and describe the other changes."""
    trained, now = trained_settings(policy), with_defaults(settings)
    _refuse_changes([*FIXED_BY_TRAINING, *also_fixed], trained, now, source)
    compared = [
        name for name in now if name in trained and name not in (*CODE_KEYS, *INCIDENTAL, "total_steps", "label")
    ]
    return [
        f"{name} {as_typed(now[name])}, not {as_typed(trained[name])}"
        for name in compared
        if now[name] != trained[name]
    ]


def announce_code(experiment: Experiment) -> None:
    if experiment.code.files:
        say(f"Running the run's own code: {', '.join(experiment.code.files)}.")
    for path in experiment.code.changed_paths():
        say(f"{path} has changed, and the run uses its own copy. To take the change, add --current-code.")


def _read_policy(source: PathLike, checkpoint: str) -> tuple[dict[str, Any], dict[str, Any], Path]:
    """The policy, the run's settings as they stand, and the folder of its modules."""
    path = Path(source).expanduser()
    if path.is_file() and path.suffix == ".safetensors":
        policy = archive.read(path)
        if "config" not in policy:
            raise archive.DamagedFile(f"{path} is not a policy file.")
        return policy, trained_settings(policy), path.absolute().parent.parent.parent / MODULES
    folder = RunFolder(path)
    settings = folder.read_settings()
    policy = folder.read_policy(checkpoint)
    return policy, settings | layout_of_format_1(policy), path.absolute() / MODULES


@dataclass
class SavedAgent:
    """On the CPU in float32, whatever it was trained on."""

    policy: dict[str, Any]
    settings: dict[str, Any]
    modules: Path
    current_code: bool = False
    supplied: Config | None = None

    def __post_init__(self) -> None:
        self.step: int = self.policy["step"]
        self.env_state: list[Any] = self.policy.get("env_state", [])
        config = base_config(self.settings).replace(device="cpu", eager=False)
        spaces, graph = Spaces.from_state(self.policy["spaces"], config), self.policy.get("graph")
        if graph or config.network_factory is None:
            self.agent = Agent(config, spaces, graph and Model.of_graph(graph, self.policy["weights"], context("cpu")))
        else:
            say(f"The policy holds no graph, so this imports {references.display_name(config.network_factory)}.")
            experiment = self.experiment(device="cpu")
            with experiment.code.in_use():
                self.agent = Agent(experiment.config, spaces)
        self.agent.restore(self.policy)

    def experiment(self, **changes: Any) -> Experiment:
        """It imports a config class of the user's."""
        code = saved_code(self.settings.get("module_files") or {}, self.modules, self.current_code)
        experiment = Experiment.from_data(self.settings, code, self.supplied).replace(**changes)
        if changes:
            with code.in_use():
                experiment = experiment.settled()
                compare_with_training(self.policy, experiment.to_data(), "This command")
        return experiment

    def evaluate(self, **changes: Any) -> dict[str, Any]:
        """On episodes whose seeds played no part in training, or in choosing the best checkpoint."""
        experiment = self.experiment(**changes)
        announce_code(experiment)
        config = experiment.config
        # Native envs need the cores more, and the network's rounding would depend on its threads.
        threads = 1 if evaluates_natively(config) else choose_threads(config, self.agent.spaces.observations)
        stream, progress = seeds.Stream.FINAL_EVALUATION, EvaluationProgress(config.eval_episodes)
        with experiment.code.in_use(), limited_threads(threads):
            evaluation = evaluate(self.agent, experiment, stream, self.env_state, progress=progress)
        played = {"step": self.step, "seed": config.seed, "deterministic": config.eval_deterministic}
        saved, used = with_defaults(self.settings), experiment.to_data()
        changed = {name: used[name] for name in changes if used[name] != saved.get(name)}
        return evaluation.summary() | played | evaluation.details() | {"changed_settings": changed}


def load_agent(
    source: PathLike, checkpoint: str = "latest", current_code: bool = False, supplied: Config | None = None
) -> SavedAgent:
    """From a run folder or a policy file."""
    policy, settings, modules = _read_policy(source, checkpoint)
    if edits := compare_with_training(policy, settings, str(Path(source, CONFIG))):
        say(f"Since this checkpoint, {CONFIG} has come to say {'; '.join(edits)}.")
    return SavedAgent(policy, settings, modules, current_code, supplied)


def start_from(source: str, agent: Agent, settings: Mapping[str, Any]) -> None:
    """Take another run's weights and statistics. What only the new agent has stays as it was drawn."""
    policy, _, _ = _read_policy(source, "latest")
    _refuse_changes(
        SHAPES_THE_ACTIONS, trained_settings(policy), with_defaults(settings), "With init_from, the new run"
    )
    theirs, ours = Spaces.from_state(policy["spaces"], agent.config), agent.spaces
    if (theirs.observations.shapes, theirs.actions.sizes) != (ours.observations.shapes, ours.actions.sizes):
        raise InputError(
            f"init_from {source} has the spaces {theirs.observations.space} and {theirs.actions.space}, "
            f"but the new run has {ours.observations.space} and {ours.actions.space}."
        )
    state = agent.state()
    agent.restore(state | policy | {"weights": state["weights"] | policy["weights"]})
    if fresh := [name for name in state["weights"] if name not in policy["weights"]]:
        say(f"{source} has no {', '.join(fresh)}. Those weights are new.")
