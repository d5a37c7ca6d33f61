"""What holds between settings: limits, conflicts, those that a trained policy fixes, and other libraries' names."""

import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from ppo_mx.config.kinds import COLUMN_NAME
from ppo_mx.config.schedules import highest, levels
from ppo_mx.errors import InputError

if TYPE_CHECKING:
    from ppo_mx.config.settings import Config

LIMITS = {
    "num_envs": 65_536,
    "threads": 256,
    "workers": 256,
    "env_workers": 256,
    "eval_episodes": 10_000_000,
    "memory_size": 16_384,
    **dict.fromkeys(("hidden_sizes", "value_hidden_sizes", "conv_filters", "conv_kernels", "conv_strides"), 65_536),
}
# MXNet reads these as float32.
SINGLE_PRECISION = ("learning_rate", "weight_decay", "adam_epsilon", "huber_delta", "value_weight", "entropy_weight")
SMALLEST, LARGEST = 1e-30, 1e30

SHAPES_THE_ACTIONS = (
    *("normalize_observations", "normalize_pictures", "picture_layout", "observation_scale", "drop_observations"),
    *("flatten_observations", "action_bounding", "network", "conv_strides", "center_pictures", "activation"),
    *("layer_norm", "memory"),
)
"""With another value, the same weights would be another policy."""
FIXED_BY_TRAINING = (
    *SHAPES_THE_ACTIONS,
    *("network_factory", "hidden_sizes", "value_hidden_sizes", "conv_filters", "conv_kernels", "shared_trunk"),
    *("memory_size", "scale_rewards", "baseline", "action_masks"),
)
INCIDENTAL = (
    *("device", "precision", "threads", "workers", "env_workers", "eager", "log_interval", "eval_interval"),
    *("checkpoint_interval", "keep_checkpoints", "tensorboard", "watch", "info_keys"),
)
"""These change what is learned by rounding and sampling at most."""

OUR_METRICS = (
    *("step", "wall_seconds", "episodes", "return_mean", "length_mean", "grad_norm", "gradient_steps"),
    *("explained_variance", "steps_per_second", "env_seconds", "inference_seconds", "update_seconds"),
)

OTHER_NAMES = {
    "total_steps": ("total_timesteps", "n_timesteps"),
    "env": ("env_id",),
    "env_wrappers": ("env_wrapper", "wrapper_class"),
    "num_envs": ("n_envs",),
    "horizon": ("n_steps", "num_steps"),
    "epochs": ("n_epochs", "update_epochs"),
    "minibatch_size": ("batch_size",),
    "learning_rate": ("lr", "anneal_lr"),
    "clip_range": ("clip_coef",),
    "value_clip_range": ("clip_range_vf", "clip_vloss"),
    "entropy_weight": ("ent_coef",),
    "value_weight": ("vf_coef",),
    "standardize_advantages": ("normalize_advantage", "norm_adv"),
    "normalize_observations": ("norm_obs", "normalize"),
    "scale_rewards": ("norm_reward",),
    "gsde_interval": ("use_sde", "sde_sample_freq"),
    "initial_log_std": ("log_std_init",),
    "network": ("policy",),
    "network_factory": ("policy_kwargs", "features_extractor_class"),
    "hidden_sizes": ("net_arch",),
    "activation": ("activation_fn",),
    "shared_trunk": ("share_features_extractor",),
    "optimizer": ("optimizer_class",),
    "memory_size": ("lstm_hidden_size",),
    "tensorboard": ("tensorboard_log",),
    "eval_interval": ("eval_freq",),
    "eval_episodes": ("n_eval_episodes",),
    "checkpoint_interval": ("save_freq",),
    "label": ("exp_name",),
}
"""What Stable-Baselines3, its Zoo and CleanRL call our settings."""


def our_name_for(name: str) -> str:
    return next((ours for ours, theirs in OTHER_NAMES.items() if name in theirs), "")


def check_metric_name(name: Any, config: "Config", owner: str, taken: Collection[str] = ()) -> None:
    ours = (*OUR_METRICS, *config._scheduled_settings(), *(f"{key}_mean" for key in config.info_keys))
    if not isinstance(name, str) or not re.fullmatch(COLUMN_NAME, name) or name in ours or name in taken:
        raise InputError(f"{owner} cannot be named {name!r}. Use a new name, of letters, digits and _ . / -")


def check_together(config: "Config") -> None:
    for name, limit in LIMITS.items():
        value = getattr(config, name) or 0
        if max(value if isinstance(value, tuple) else [value]) > limit:
            raise InputError(f"{name} cannot be {value}: the limit is {limit:,}.")
    for name in SINGLE_PRECISION:
        if any(level and not SMALLEST <= level <= LARGEST for level in levels(getattr(config, name))):
            raise InputError(f"{name} must be 0 or lie between {SMALLEST:g} and {LARGEST:g}, to fit in float32.")
    samples, envs = config.num_envs * config.horizon, env_count(config)
    conflicts = {
        "conv_filters, conv_kernels and conv_strides must be equally long.": not (
            len(config.conv_filters) == len(config.conv_kernels) == len(config.conv_strides)
        ),
        f"num_minibatches is {config.num_minibatches}, but a rollout has only {samples} samples.": (
            config.paths is None and (config.num_minibatches or 0) > samples
        ),
        "epsilon_rule greedy never explores while epsilon is 0. Set --epsilon.": (
            highest(config.epsilon) == 0 and config.epsilon_rule == "greedy"
        ),
        "value_hidden_sizes needs a trunk of the value's own. Set --shared-trunk false.": (
            config.value_hidden_sizes is not None and config.shared_trunk
        ),
        "value_target returns means a value_lambda of 1. Set one of the two.": (
            config.value_target == "returns" and config.value_lambda not in (None, 1)
        ),
        "eager runs in float32 in one process. Set --workers 1 and --precision float32.": (
            config.eager and ((config.workers or 1) > 1 or config.precision == "bfloat16")
        ),
        f"{config.workers} workers cannot share {envs} envs. Raise num_envs or paths.": (
            config.workers is not None and config.workers > envs
        ),
        "info_keys cannot be step, return or length, which episodes.csv has already.": (
            {"step", "return", "length"} & set(config.info_keys)
        ),
    }
    for message, applies in conflicts.items():
        if applies:
            raise InputError(message)


def env_count(config: "Config") -> int:
    return min(config.num_envs, config.paths or config.num_envs)
