"""Loading an agent from a policy file, and scoring it. Loading imports none of the user's code."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ppo_mx import seeds
from ppo_mx.algorithm.action_distribution import ActionDistribution, Sampler
from ppo_mx.algorithm.agent import Agent, holds_graphs
from ppo_mx.algorithm.metrics import note_missing_info
from ppo_mx.config import Config, references, syntax
from ppo_mx.config.experiment import (
    CODE_KEYS,
    Experiment,
    base_config,
    compare_with_training,
    saved_code,
    with_defaults,
)
from ppo_mx.config.metadata import setting_names
from ppo_mx.config.setting_types import DISTRIBUTIONS
from ppo_mx.config.user_code import UserCode
from ppo_mx.distributions import make_distribution
from ppo_mx.envs.open import evaluates_natively
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError, WriteError, say
from ppo_mx.parallel.hardware import limited_threads, thread_budget
from ppo_mx.run.announcement import announce_code, announce_protocol
from ppo_mx.run.evaluation import evaluate, refuse_unusable_epsilon
from ppo_mx.run.planning import RunPlan, plan_run
from ppo_mx.run.progress import EvaluationProgress
from ppo_mx.run_folder.checkpoints import (
    DamagedFile,
    read_archive,
    stated_checksum,
)
from ppo_mx.run_folder.folder import CONFIG, MODULES, PathLike, RunFolder
from ppo_mx.run_folder.record import differing_names

PLAY_SETTINGS = ("env_workers", "eval_episodes", "info_keys", "threads", "watch")
"""What bears on an evaluation besides the task, the protocol and the seed."""


class PolicySource(NamedTuple):
    """A policy file's content, and where it comes from."""

    policy: dict[str, Any]
    settings: dict[str, Any]
    """The run's, as they stand."""
    file: Path
    folder: RunFolder | None
    """None if the file was named."""

    def code(self, current: bool) -> UserCode:
        """Return the run's copies of the user's files or, if `current`, those files as they are now."""
        return saved_code(self.settings, self._copies, current)

    def refuse_missing_copies(self) -> None:
        """Refuse to run the user's files in the run's name where its copies are gone, since they may have changed."""
        for name in self.settings.get("module_files") or {}:
            if not (self._copies / f"{name}.py").is_file():
                raise InputError(
                    f"{self.file} is not in a run folder that holds {MODULES}/{name}.py, the code that it was trained "
                    "with. Use its whole run folder. Or evaluate on your files as they are now, with --current-code "
                    'or code="current".'
                )

    @property
    def _copies(self) -> Path:
        return self.file.absolute().parent.parent.parent / MODULES


def read_policy(source: PathLike, checkpoint: str) -> PolicySource:
    """Read a policy file, or the "latest" or "best" one of a run folder."""
    path = Path(source).expanduser()
    if path.is_file() and path.suffix == ".safetensors":
        policy = read_archive(path)
        if "config" not in policy:
            raise DamagedFile(f"{path} is not a policy file.")
        return PolicySource(policy, with_defaults(policy["config"]), path, None)
    if path.is_file() and path.suffix == ".params":
        raise InputError(
            f"{path} holds a Gluon block's weights, not a run. Load it in a network_factory: build the block there, "
            f"call block.load_parameters({str(path.absolute())!r}), and return it."
        )
    folder = RunFolder(path)
    return PolicySource(folder.read_policy(checkpoint), folder.read_settings(), folder.policy_path(checkpoint), folder)


def load_agent(
    source: PathLike, checkpoint: str = "latest", current_code: bool = False, supplied: Config | None = None
) -> "SavedAgent":
    """Load the agent of a run folder or a policy file. `supplied` has the code that no file holds."""
    found = read_policy(source, checkpoint)
    edits = compare_with_training(found.policy, found.settings, str(Path(source, CONFIG)))
    if edits:
        say(f"{CONFIG} has changed since this checkpoint. It now has {'; '.join(edits)}.")
    return SavedAgent(found, checkpoint, current_code, supplied)


class SavedAgent:
    """A trained agent, on the CPU in float32 whatever it was trained on."""

    def __init__(self, source: PolicySource, checkpoint: str, current_code: bool, supplied: Config | None) -> None:
        self._source = source
        self._checkpoint = checkpoint
        self._current_code = current_code
        self._supplied = supplied
        self.step: int = source.policy["step"]
        self.env_state: list[Any] = source.policy["env_state"]
        self.agent = self._build_agent()

    def _build_agent(self) -> Agent:
        """Build the agent from its saved graphs. Code that could not be traced, as under `eager`, must be run again."""
        policy = self._source.policy
        config = base_config(self._source.settings).replace(device="cpu", eager=False)
        spaces = Spaces.from_state(policy["spaces"], config)
        if holds_graphs(policy, config) or not _has_own_block(config):
            return Agent.of_policy(config, spaces, policy)
        say(f"The policy holds no graph, so this imports {_own_block_name(config)}.")
        return self.rebuilt_agent(device="cpu")

    def rebuilt_agent(self, **changes: Any) -> Agent:
        """Return the agent with its Gluon blocks, which imports any network or distribution of the user's."""
        policy: dict[str, Any] = self._source.policy | {"graph": None}
        config = base_config(self._source.settings).replace(**changes)
        spaces = Spaces.from_state(policy["spaces"], config)
        if not _has_own_block(config):
            return Agent.of_policy(config, spaces, policy)
        self._refuse_other_code(_own_block_name(config))
        experiment = self._saved_experiment()
        with experiment.code.in_use():
            return Agent.of_policy(experiment.config.replace(**changes), spaces, policy)

    def config(self) -> Config:
        """Return the run's config. On Atari it holds the run's own `env_wrappers`, for `atari.make_env`."""
        experiment = self._saved_experiment()
        config = experiment.config.replace(device="cpu")
        if not config._suite.name or not config.env_wrappers or references.holds_unsaved(list(config.env_wrappers)):
            return config
        self._refuse_other_code("env_wrappers")
        with experiment.code.importable():
            return config.replace(env_wrappers=[references.resolve(wrapper) for wrapper in config.env_wrappers])

    def _refuse_other_code(self, needed: str) -> None:
        if not self._current_code:
            self._source.refuse_missing_copies()
        if self._source.code(self._current_code).differs_from_loaded():
            raise InputError(
                f"The policy needs the run's own {needed}, and this process has imported another version of its files. "
                "Load it in a new process."
            )

    def _saved_experiment(self) -> Experiment:
        return Experiment.from_data(self._source.settings, self._source.code(self._current_code), self._supplied)

    def experiment(self, **changes: Any) -> Experiment:
        """Return the config with which to play, and its code. This imports the user's config class."""
        return self._with_changes(self._playable_experiment(), changes)

    def _playable_experiment(self) -> Experiment:
        """Return the saved experiment, or refuse if it needs a copy of a user's file that the run has lost."""
        if not self._current_code:
            self._source.refuse_missing_copies()
        return self._saved_experiment()

    def _with_changes(self, saved: Experiment, changes: dict[str, Any]) -> Experiment:
        """Return the saved experiment with other settings. Refuse those that only training reads."""
        changes = dict(changes)
        if "epsilon" in changes:  # Training's epsilon plays no part in an evaluation.
            changes["eval_epsilon"] = changes.pop("epsilon")
        with saved.code.importable():
            experiment = saved.replace(**changes)
            if changes:
                experiment = experiment.validated()
                compare_with_training(self._source.policy, experiment.to_data(), "This command")
                changed = [name for name in changes if getattr(experiment.config, name) != getattr(saved.config, name)]
                _refuse_training_settings(experiment.config, changed)
            if not experiment.config.eval_deterministic:
                self._restore_held_noise(experiment.config)
        return experiment

    def _restore_held_noise(self, config: Config) -> None:
        """Take the user's distribution from its code if it holds its noise, which its saved graph cannot."""
        actions = self.agent.spaces.actions
        if actions.real_count and config.distribution not in DISTRIBUTIONS:
            distribution = make_distribution(config, actions.real_count)
            if distribution.noise_interval:
                self.agent.distribution = ActionDistribution(actions.sizes, Sampler(distribution))

    def evaluate(self, **changes: Any) -> dict[str, Any]:
        """Score the agent on episodes whose seeds played no part in training, and keep the score in its folder."""
        trained = self._playable_experiment()
        experiment = self._with_changes(trained, changes)
        config = experiment.config
        spaces = self.agent.spaces
        refuse_unusable_epsilon(config, spaces)
        announce_code(experiment)
        announce_protocol(trained.config, config)
        threads = config.threads or thread_budget()
        if evaluates_natively(config):
            threads = 1  # Native envs need the cores more, and the network's rounding would depend on its threads.
        progress = EvaluationProgress()
        with experiment.code.importable(), limited_threads(threads):
            plan = plan_run(experiment, spaces, share_on_host=0, is_new_run=False)
            with experiment.code.in_use():
                stream = seeds.Stream.FINAL_EVALUATION
                evaluation = evaluate(self.agent, experiment, plan.env, stream, self.env_state, progress=progress)

        saved = with_defaults(self._source.settings)
        method_settings = setting_names(type(config), "method")
        changed_settings = {}
        for name, value in experiment.to_data().items():
            follows_protocol = name in method_settings and name not in changes  # as terminal_on_life_loss does
            if value != saved.get(name, value) and name not in CODE_KEYS and not follows_protocol:
                changed_settings[name] = value
        score = evaluation.summary()
        score |= {"step": self.step, "seed": config.seed, "deterministic": config.eval_deterministic}
        score |= evaluation.details()
        score |= {"changed_settings": changed_settings, "origin": self._origin(plan)}
        for key in config.info_keys:
            if score[f"{key}_mean"] is None:
                note_missing_info(key)
        self._keep(score)
        return score

    def _origin(self, plan: RunPlan) -> dict[str, Any]:
        """Return which weights were scored, on what, and with which code and data."""
        config = plan.experiment.config
        settings = plan.experiment.to_data()
        code = plan.record.current_method["code"]
        data = plan.record.current_method["data"]
        origin = {
            "checkpoint": "file",
            "weights": stated_checksum(self._source.file),
            "finished": False,
            "env": config._suite.env_name(plan.env.name),
            "protocol": {name: settings[name] for name in setting_names(type(config), "task", "protocol")},
            "code": syntax.digest_of(code) if code else "",
            "data": data,
            "changed_files": {},
        }
        if self._source.folder is None:
            return origin
        record = self._source.folder.read_record()
        differences = record.differences(plan.record)
        changed_files = {}
        if "code" in differences:
            changed_files["code"] = syntax.digest_of(code)
        if "data" in differences:
            for name in differing_names(record.current_method["data"], data):
                changed_files[name] = data.get(name)
        is_finished = record.status == "finished"
        return origin | {"checkpoint": self._checkpoint, "finished": is_finished, "changed_files": changed_files}

    def _keep(self, score: dict[str, Any]) -> None:
        """Write a score into the run's folder. One that holds only policies, as a shipped agent's, stays as it is."""
        folder = self._source.folder
        if folder is None or folder.holds_only_policies:
            return
        try:
            folder.write_score(score)
        except WriteError as error:
            say(f"{error} This score is not saved in the run folder.")


def _has_own_block(config: Config) -> bool:
    return config.network_factory is not None or config.distribution not in DISTRIBUTIONS


def _own_block_name(config: Config) -> str:
    return references.display_name(config.network_factory or config.distribution)


def _refuse_training_settings(config: Config, names: Iterable[str]) -> None:
    """Refuse a change to one of our settings that only training reads, unless the user's env may read it too."""
    idle = set(setting_names(Config, "method", "hardware", "logging")) - set(PLAY_SETTINGS)
    builders = list(config.env_wrappers)
    if config.env_factory and not str(config.env_factory).startswith(f"{config._suite.name}:"):
        builders.append(config.env_factory)
    for name in names:
        if name in idle and not any({"config", name} & set(references.parameter_names(each)) for each in builders):
            raise InputError(f"{name} only affects training, and cannot change how the policy plays. Leave it out.")
