"""An agent as a policy file holds it. Loading one imports none of the user's code."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppo_mx import seeds
from ppo_mx.algorithm.agent import Agent
from ppo_mx.config import Config, references
from ppo_mx.config.changes import compare_with_training
from ppo_mx.config.experiment import Experiment, base_config, saved_code, with_defaults
from ppo_mx.config.kinds import DISTRIBUTIONS
from ppo_mx.envs.open import evaluates_natively
from ppo_mx.envs.spaces import Spaces
from ppo_mx.messages import say
from ppo_mx.parallel.hardware import limited_threads
from ppo_mx.run.announcement import announce_code
from ppo_mx.run.evaluation import evaluate
from ppo_mx.run.progress import EvaluationProgress
from ppo_mx.run.resources import choose_threads
from ppo_mx.run_folder import archive
from ppo_mx.run_folder.folder import CONFIG, MODULES, PathLike, RunFolder


def read_policy(source: PathLike, checkpoint: str) -> tuple[dict[str, Any], dict[str, Any], Path]:
    """The policy, the run's settings as they stand, and the folder of its modules."""
    path = Path(source).expanduser()
    if path.is_file() and path.suffix == ".safetensors":
        policy = archive.read(path)
        if "config" not in policy:
            raise archive.DamagedFile(f"{path} is not a policy file.")
        return policy, with_defaults(policy["config"]), path.absolute().parent.parent.parent / MODULES
    folder = RunFolder(path)
    settings = folder.read_settings()
    policy = folder.read_policy(checkpoint)
    return policy, settings, path.absolute() / MODULES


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
        self.env_state: list[Any] = self.policy["env_state"]
        config = base_config(self.settings).replace(device="cpu", eager=False)
        spaces, graph = Spaces.from_state(self.policy["spaces"], config), self.policy["graph"]
        has_sampler = self.policy["sampler"] or config.distribution == "gaussian"
        if has_sampler and (graph or (config.network_factory is None and config.distribution in DISTRIBUTIONS)):
            self.agent = Agent(config, spaces, self.policy if graph else None)
        else:
            code = config.network_factory or config.distribution
            say(f"The policy holds no graph, so this imports {references.display_name(code)}.")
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
    policy, settings, modules = read_policy(source, checkpoint)
    if edits := compare_with_training(policy, settings, str(Path(source, CONFIG))):
        say(f"Since this checkpoint, {CONFIG} has come to say {'; '.join(edits)}.")
    return SavedAgent(policy, settings, modules, current_code, supplied)
