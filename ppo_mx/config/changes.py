# SHIM
from ppo_mx.config.experiment import compare_with_training  # noqa: F401
from ppo_mx.config.metadata import setting_names
from ppo_mx.config.settings import Config

INCIDENTAL = [n for n in setting_names(Config, "hardware", "logging") if n not in ("label", "eval_episodes")]
