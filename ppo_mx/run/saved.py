"""An agent as a policy file holds it. Loading one imports none of the user's code."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ppo_mx import seeds
from ppo_mx.algorithm.agent import Agent
from ppo_mx.analysis.runs import Run
from ppo_mx.config import Config, references
from ppo_mx.config.changes import compare_with_training
from ppo_mx.config.experiment import CODE_KEYS, Experiment, base_config, saved_code, with_defaults
from ppo_mx.config.setting_types import DISTRIBUTIONS
from ppo_mx.config.user_code import CHECKOUT
from ppo_mx.envs.open import evaluates_natively
from ppo_mx.envs.probe import probe_env
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import WriteError
from ppo_mx.messages import say
from ppo_mx.parallel.hardware import limited_threads
from ppo_mx.run.announcement import announce_code
from ppo_mx.run.episodes import note_missing_info
from ppo_mx.run.evaluation import evaluate
from ppo_mx.run.progress import EvaluationProgress
from ppo_mx.run.resources import choose_threads
from ppo_mx.run_folder import archive
from ppo_mx.run_folder.folder import CONFIG, MODULES, PathLike, RunFolder
from ppo_mx.run_folder.score_files import TASK, record_score


class PolicySource(NamedTuple):
    policy: dict[str, Any]
    settings: dict[str, Any]
    """The run's, as they stand."""
    file: Path
    folder: RunFolder | None
    """None if the file was named."""


def read_policy(source: PathLike, checkpoint: str) -> PolicySource:
    path = Path(source).expanduser()
    if path.is_file() and path.suffix == ".safetensors":
        policy = archive.read(path)
        if "config" not in policy:
            raise archive.DamagedFile(f"{path} is not a policy file.")
        return PolicySource(policy, with_defaults(policy["config"]), path, None)
    folder = RunFolder(path)
    return PolicySource(folder.read_policy(checkpoint), folder.read_settings(), folder.policy_path(checkpoint), folder)


@dataclass
class SavedAgent:
    """On the CPU in float32, whatever it was trained on."""

    source: PolicySource
    checkpoint: str
    current_code: bool = False
    supplied: Config | None = None

    def __post_init__(self) -> None:
        self.policy, self.settings = self.source.policy, self.source.settings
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
        code = saved_code(self.settings, self.source.file.absolute().parent.parent.parent / MODULES, self.current_code)
        experiment = Experiment.from_data(self.settings, code, self.supplied).replace(**changes)
        if changes:
            with code.in_use():
                experiment = experiment.validated()
                compare_with_training(self.policy, experiment.to_data(), "This command")
        return experiment

    def evaluate(self, **changes: Any) -> dict[str, Any]:
        """On episodes whose seeds played no part in training, or in choosing the best checkpoint."""
        experiment = self.experiment(**changes)
        announce_code(experiment)
        config = experiment.config
        # Native envs need the cores more, and the network's rounding would depend on its threads.
        threads = 1 if evaluates_natively(config) else config.threads or choose_threads(self.agent.spaces.observations)
        stream, progress = seeds.Stream.FINAL_EVALUATION, EvaluationProgress(config.eval_episodes)
        with experiment.code.in_use(), limited_threads(threads):
            env = probe_env(experiment, self.agent.spaces, is_new_run=False)
            evaluation = evaluate(self.agent, experiment, env, stream, self.env_state, progress=progress)
        saved, used, folder = with_defaults(self.settings), experiment.to_data(), self.source.folder
        origin = {
            "checkpoint": self.checkpoint if folder else "file",
            "weights": archive.stated_checksum(self.source.file),
            "finished": bool(folder and Run.read(folder).is_finished),
            "env": config._env_name(env.name),
            "protocol": {name: used[name] for name in (*TASK, *config._protocol()) if name in used},
            "code": experiment.code.digest,
            "data": env.data,
        }
        changed = {
            name: value for name, value in used.items() if value != saved.get(name, value) and name not in CODE_KEYS
        }
        played = {"step": self.step, "seed": config.seed, "deterministic": config.eval_deterministic}
        score = evaluation.summary() | played | evaluation.details() | {"changed_settings": changed, "origin": origin}
        for key in (key for key in config.info_keys if score[f"{key}_mean"] is None):
            note_missing_info(key)
        if folder and not folder.path.resolve().is_relative_to(CHECKOUT / "experiments"):  # not the shipped agents
            try:
                record_score(folder, score)
            except WriteError as fault:
                say(f"{fault} So the run does not keep this score.")
        return score


def load_agent(
    source: PathLike, checkpoint: str = "latest", current_code: bool = False, supplied: Config | None = None
) -> SavedAgent:
    """From a run folder or a policy file."""
    found = read_policy(source, checkpoint)
    if edits := compare_with_training(found.policy, found.settings, str(Path(source, CONFIG))):
        say(f"Since this checkpoint, {CONFIG} has come to say {'; '.join(edits)}.")
    return SavedAgent(found, checkpoint, current_code, supplied)
