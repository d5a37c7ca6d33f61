"""Refusing to vary a setting that can change nothing. Its values would only be scored as more seeds."""

from collections.abc import Callable, Sequence
from typing import Any

from ppo_mx.config import Config, references
from ppo_mx.config.experiment import Experiment
from ppo_mx.envs.probe import EnvDescription
from ppo_mx.errors import InputError

OUR_NETWORKS_SETTINGS = (
    *("hidden_sizes", "value_hidden_sizes", "conv_filters", "conv_kernels", "conv_strides", "center_pictures"),
    *("activation", "layer_norm", "shared_trunk", "observation_scale", "residual_blocks"),
)
NEEDS: dict[tuple[str, ...], tuple[str, Callable[[Config, Any], Any]]] = {
    ("huber_delta",): ("value_loss huber", lambda config, spaces: config.value_loss == "huber" or config.loss_function),
    ("max_path_length",): ("paths", lambda config, spaces: config.paths),
    ("horizon",): ("paths none", lambda config, spaces: not config.paths),
    ("minibatch_size",): ("num_minibatches none", lambda config, spaces: not config.num_minibatches),
    ("baseline_ridge",): ("baseline fitted", lambda config, spaces: config.baseline == "fitted"),
    ("memory_size", "sequence_length"): (
        "memory",
        lambda config, spaces: config.memory != "none" or config.network_factory,
    ),
    ("adam_beta1", "adam_beta2"): ("adam or soap", lambda config, spaces: config.optimizer not in ("rmsprop", "sgd")),
    ("rmsprop_decay",): ("rmsprop", lambda config, spaces: config.optimizer not in ("adam", "soap", "sgd")),
    ("sgd_momentum",): ("sgd", lambda config, spaces: config.optimizer not in ("adam", "soap", "rmsprop")),
    ("action_bounding", "initial_log_std"): (
        "Gaussian actions",
        lambda config, spaces: spaces.actions.real_count and config.distribution != "beta",
    ),
    ("conv_filters", "conv_kernels", "conv_strides", "residual_blocks", "center_pictures", "normalize_pictures"): (
        "pictures",
        lambda config, spaces: spaces.observations.images or config.network_factory,
    ),
    OUR_NETWORKS_SETTINGS: (
        "a network_factory that takes `config`",
        lambda config, spaces: not config.network_factory or _takes_config(config.network_factory),
    ),
}


def _takes_config(factory: Any) -> bool:
    return "config" in references.parameter_names(factory)


def refuse_idle_setting(name: str, variants: Sequence[tuple[Experiment, EnvDescription]]) -> None:
    with variants[0][0].code.in_use():
        needs = [need for names, need in NEEDS.items() if name in names]
        for what, holds in needs:
            if not any(holds(experiment.config, env.spaces) for experiment, env in variants):
                raise InputError(f"Varying {name} can change nothing here: it needs {what}.")
        factory = variants[0][0].config.env_factory
        if name == "env" and factory and not _takes_config(factory):
            raise InputError(f"Varying env can change nothing: the env_factory always builds {variants[0][1].name}.")
