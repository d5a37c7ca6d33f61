"""The settings of a run, and the user's code that they name."""

from ppo_mx.config.settings import Config

__all__ = ["Config"]
