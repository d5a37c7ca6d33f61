"""Hints for a setting that is misspelt, or typed under another library's name."""

from collections.abc import Iterable

from ppo_mx.errors import suggest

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


def suggest_setting(name: str, choices: Iterable[str], as_flag: bool = False) -> str:
    """Our name for another library's setting, or else the closest spelling."""

    def spelt(word: str) -> str:
        return f"--{word.replace('_', '-')}" if as_flag else word

    names = [spelt(choice) for choice in choices]
    ours = spelt(next((ours for ours, theirs in OTHER_NAMES.items() if name.replace("-", "_") in theirs), ""))
    return f" Here it is called {ours}." if ours in names else suggest(spelt(name), names)
