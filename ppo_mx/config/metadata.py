"""What a setting's field says besides its type and default, and the checks that read it."""

import ast
import dataclasses
import functools
import inspect
import itertools
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import gymnasium

from ppo_mx.config import references
from ppo_mx.config.schedules import levels
from ppo_mx.config.setting_types import flag_of, is_code
from ppo_mx.errors import InputError, suggest

Role = Literal["method", "task", "protocol", "seed", "hardware", "logging"]
SMALLEST_FLOAT32 = 1e-30
LARGEST_FLOAT32 = 1e30
PEER_HINTS = {
    "anneal_lr": (
        "Here {name} takes a schedule. To anneal it to 0, give Schedule(2.5e-4, 0), or as a flag 2.5e-4,0. "
        "A single number stays constant."
    ),
    "clip_vloss": "Here {name} takes the range: give it CleanRL's clip_coef, or none for no clipping.",
    "vf_coef": "Here it is called {name}. Keep Stable-Baselines3's value, but halve CleanRL's.",
    "batch_size": "Stable-Baselines3's is called {name} here. CleanRL's is the whole rollout, num_envs times horizon.",
    "normalize": "Here it is two settings: {name} and scale_rewards.",
    "use_sde": "Here {name} turns gSDE on. Give it sde_sample_freq, or the horizon if that is -1 or unset.",
    "sde_sample_freq": "Here it is called {name}, and it turns gSDE on. For -1, give the horizon.",
    "log_std_init": (
        "Here it is called {name}. Without squash_output, subtract ln(half the action range). "
        "With gSDE, add ln(the last layer's width) / 2."
    ),
    "policy": "Here the observations choose the network, unless you set {name}. For an LSTM policy, set memory.",
    "policy_kwargs": (
        "Here its entries are settings, such as hidden_sizes, activation and initial_log_std. "
        "For a network of your own, set {name}."
    ),
    "features_extractor_class": "Here {name} builds the whole network, with its policy and value heads.",
    "net_arch": "Here it is called {name}. For other widths in the value network, set value_hidden_sizes.",
    "share_features_extractor": (
        "On images it is called {name} here. On vectors leave that unset, for separate policy and value MLPs."
    ),
    "tensorboard_log": "Here {name} is true or false, and the event files go into the run's folder.",
    **dict.fromkeys(
        ["normalize_advantage", "norm_adv"], "Here it is called {name}. For true give minibatch, and for false 'none'."
    ),
    **dict.fromkeys(
        ["eval_freq", "save_freq"],
        "Here it is called {name}, and counts steps over all envs. Multiply a callback's value by n_envs.",
    ),
}
"""The hints for those `aliases` whose value does not carry over as it is. `name` is our setting or its flag."""


@dataclass(frozen=True)
class Need:
    """A condition without which a setting has no effect."""

    description: str
    """Completes the sentence "It needs ..."."""
    is_met: Callable[[Any, Any], bool]
    """A function of the config and the env's `Spaces`."""


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """The facts about one setting. A plain dataclass field has these defaults."""

    role: Role = "method"
    """A method setting changes what is learned. A task setting chooses what is played, and a protocol setting how it
    is played and scored. Hardware and logging change what is learned by rounding and sampling at most."""
    aliases: Sequence[str] = ()
    """What Stable-Baselines3, its Zoo and CleanRL call it."""
    limit: int | None = None
    """The largest value that a run accepts, for each item of a list."""
    float32: bool = False
    """MXNet reads it as float32, so it must fit in one."""
    needs: Sequence[Need] = ()
    """Unless all of these are met, it has no effect."""
    fixed: bool = False
    """It cannot change once a policy has been trained."""
    shapes_actions: bool = False
    """With another value the same weights would be another policy. So it is fixed, and for `init_from` too."""


def setting(default: Any, **metadata: Any) -> Any:
    """Return a dataclass field with this default. The keywords are those of `Metadata`."""
    described = {"ppo_mx": Metadata(**metadata)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, hash=False, metadata=described)
    return dataclasses.field(default=default, metadata=described)


def _read_metadata(config_class: type) -> dict[str, Metadata]:
    """Return each setting's metadata. A subclass that only changes a default keeps its base's."""
    found = {field.name: Metadata() for field in dataclasses.fields(config_class)}
    for base in _dataclass_bases(config_class):
        for field in dataclasses.fields(base):
            if "ppo_mx" in field.metadata:
                found[field.name] = field.metadata["ppo_mx"]
    return found


setting_metadata: Callable[[type], dict[str, Metadata]] = functools.cache(_read_metadata)


def _dataclass_bases(config_class: type) -> list[type]:
    """Return the class and the dataclasses that it inherits from, the most basic first."""
    return [base for base in reversed(config_class.__mro__) if dataclasses.is_dataclass(base)]


def setting_names(config_class: type, *roles: Role) -> list[str]:
    """Return the names of the settings that have one of these roles."""
    return [name for name, metadata in setting_metadata(config_class).items() if metadata.role in roles]


def fixed_settings(config_class: type) -> list[str]:
    """Return the names of the settings that cannot change once a policy has been trained."""
    described = setting_metadata(config_class)
    return [name for name, metadata in described.items() if metadata.fixed or metadata.shapes_actions]


def action_settings(config_class: type) -> list[str]:
    """Return the names of the settings that decide which actions a set of weights takes."""
    return [name for name, metadata in setting_metadata(config_class).items() if metadata.shapes_actions]


def check_limits(config: Any) -> None:
    """Refuse a setting that lies beyond its limit, or does not fit in float32."""
    for name, metadata in setting_metadata(type(config)).items():
        value = getattr(config, name)
        if value is None:
            continue
        if metadata.limit is not None and any(number > metadata.limit for number in _numbers(value)):
            raise InputError(f"{name} cannot be {value}: the limit is {metadata.limit:,}.")
        if metadata.float32 and not all(_fits_float32(number) for number in _numbers(value)):
            raise InputError(
                f"{name} must be 0 or lie between {SMALLEST_FLOAT32:g} and {LARGEST_FLOAT32:g}, to fit in float32."
            )


def _numbers(value: Any) -> Sequence[float]:
    if isinstance(value, tuple | list):
        return value
    return levels(value)


def _fits_float32(number: float) -> bool:
    return number == 0 or SMALLEST_FLOAT32 <= number <= LARGEST_FLOAT32


def setting_called(word: str, config_class: type) -> str | None:
    """Return the setting that has this name, here or in a peer library."""
    described = setting_metadata(config_class)
    if word in described:
        return word
    for name, metadata in described.items():
        if word in metadata.aliases:
            return name
    return None


def suggest_setting(word: str, config_class: type, choices: Iterable[str]) -> str:
    """Return a hint that leads from a peer's setting or flag to ours, or else to the closest of `choices`."""
    bare_word = word.lstrip("-").replace("-", "_")
    if bare_word.removeprefix("no_") in PEER_HINTS:  # CleanRL turns a switch off as --no-anneal-lr.
        bare_word = bare_word.removeprefix("no_")
    name = setting_called(bare_word, config_class)
    if name is None or name == bare_word:
        return suggest(word, choices)
    if word.startswith("--"):
        name = flag_of(name)
    return " " + PEER_HINTS.get(bare_word, "Here it is called {name}.").format(name=name)


def having(name: str, *values: Any, unless: str | None = None) -> Need:
    """Return the need that the setting `name` has one of `values`. Without values, it must be set at all.

    The user's code may read any setting. So the need is also met if `name`, or the setting `unless`, holds code.
    """

    def is_met(config: Any, spaces: Any) -> bool:
        value = getattr(config, name)
        if is_code(value) or (unless is not None and is_code(getattr(config, unless))):
            return True
        if values:
            return value in values
        return bool(value)

    choices = " or ".join(str(value).lower() for value in values)
    return Need(f"{name} {choices}".strip(), is_met)


def _takes(factory: Any, *parameters: str) -> bool:
    """Return whether the settings reach what is built: no factory replaces ours, or it takes one of `parameters`."""
    return factory is None or not set(parameters).isdisjoint(references.parameter_names(factory))


def _reach_network(config: Any, spaces: Any) -> bool:
    return _takes(config.network_factory, "default_network", "config")


def _has_images(config: Any, spaces: Any) -> bool:
    return bool(spaces.observations.images) or config.network_factory is not None


def _has_parts(config: Any, spaces: Any) -> bool:
    return isinstance(spaces.observations.space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple)


def _normalizes(config: Any, spaces: Any) -> bool:
    may_normalize_images = bool(spaces.observations.images) and config.normalize_pictures is not False
    return config.normalize_observations or may_normalize_images


def _has_gaussian_actions(config: Any, spaces: Any) -> bool:
    return spaces.actions.real_count > 0 and config.distribution != "beta"


IMAGES = Need("images", _has_images)
PARTS = Need("a Dict or Tuple observation", _has_parts)
NORMALIZATION = Need("normalize_observations or normalize_pictures", _normalizes)
DISCRETE_ACTIONS = Need("discrete actions", lambda config, spaces: len(spaces.actions.sizes) > 0)
CONTINUOUS_ACTIONS = Need("continuous actions", lambda config, spaces: spaces.actions.real_count > 0)
GAUSSIAN_ACTIONS = Need("Gaussian actions", _has_gaussian_actions)
SEVERAL_EPOCHS = Need("more than one epoch", lambda config, spaces: config.epochs > 1)
NAMED_ENV = Need("an env_factory that takes `config`", lambda config, spaces: _takes(config.env_factory, "config"))
OUR_NETWORK = Need("a network_factory that takes `default_network` or `config`", _reach_network)
OUR_DENSE_LAYERS = Need(
    OUR_NETWORK.description, lambda config, spaces: config.central_critic or _reach_network(config, spaces)
)
CONV = having("network", "auto", "conv", unless="network_factory")
MEMORY = having("memory", "lstm", "gru", unless="network_factory")
CRITIC = having("baseline", "critic", unless="loss_function")


def settings_of_our_network(config_class: type) -> list[str]:
    """Return the settings that describe the network which a `network_factory` replaces."""
    described = setting_metadata(config_class)
    return [name for name, metadata in described.items() if {OUR_NETWORK, OUR_DENSE_LAYERS} & set(metadata.needs)]


def ignored_by_factory(config: Any) -> list[str]:
    """Return the settings of our network that the config's `network_factory` has no way to read."""
    unmet = [need for need in (OUR_NETWORK, OUR_DENSE_LAYERS) if not need.is_met(config, None)]
    described = setting_metadata(type(config))
    return [name for name, metadata in described.items() if any(need in unmet for need in metadata.needs)]


def refuse_idle_setting(name: str, variants: Sequence[tuple[Any, Any]]) -> None:
    """Refuse to vary a setting that has no effect in any variant, since its values would only be more seeds.

    Each variant is an `Experiment` and the description of its env.
    """
    first = variants[0][0]
    with first.code.in_use():
        for need in setting_metadata(type(first.config))[name].needs:
            if not any(need.is_met(experiment.config, env.spaces) for experiment, env in variants):
                raise InputError(f"Varying {name} can change nothing here: it needs {need.description}.")


@dataclass(frozen=True)
class FieldHelp:
    """What a class's source says about a field."""

    topic: str
    """The comment that heads its group of fields. It is empty if there is none."""
    text: str
    """The string under the field, or else the comment at the end of its line."""


def field_help(cls: type) -> dict[str, FieldHelp]:
    """Return the help of each field of a dataclass. A subclass that says nothing about a field keeps its base's."""
    found = {field.name: FieldHelp("", "") for field in dataclasses.fields(cls)}
    for base in _dataclass_bases(cls):
        for name, own in declared_help(base).items():
            if name in found:
                found[name] = FieldHelp(found[name].topic or own.topic, own.text or found[name].text)
    return found


def declared_help(cls: type) -> dict[str, FieldHelp]:
    """Return the help of the fields that this class itself declares, from its source."""
    try:
        source = textwrap.dedent(inspect.getsource(cls))
        definition = ast.parse(source).body[0]
    except (OSError, TypeError, SyntaxError):  # A notebook's class has no source.
        return {}
    assert isinstance(definition, ast.ClassDef)
    lines = source.encode().splitlines()  # The syntax tree counts columns in bytes.
    found = {}
    topic = ""
    for statement, following in itertools.zip_longest(definition.body, definition.body[1:]):
        if not isinstance(statement, ast.AnnAssign):
            continue
        topic = _comment(lines[statement.lineno - 2]) or topic
        if isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant):
            text = " ".join(str(following.value.value).split())
        else:
            last_line = lines[(statement.end_lineno or statement.lineno) - 1]
            text = _comment(last_line[statement.end_col_offset :])
        found[ast.unparse(statement.target)] = FieldHelp(topic, text)
    return found


def _comment(code: bytes) -> str:
    """Return the text of a comment that stands alone in `code`, or else an empty string."""
    text = code.decode().strip()
    if not text.startswith("#"):
        return ""
    return text.lstrip("# ")
