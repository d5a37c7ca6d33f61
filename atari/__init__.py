"""Atari games for ppo_mx, through our own wrappers or through ale-py's C++ vector env."""

from atari.config import AtariConfig
from atari.envs import make_env

__all__ = ["AtariConfig", "make_env"]
