"""The name that the manual uses."""

from frozen_presets.atari import config

__all__ = ["config"]
