"""Proximal Policy Optimization on MXNet Gluon.

The names in `__all__` and the blocks in `ppo_mx.networks` are the public interface.
Importing this package prepares MXNet's import without making it.
"""

import sys

from ppo_mx.algorithm.loss import ppo_loss
from ppo_mx.api import evaluate, load, resume, train
from ppo_mx.config import Config, kinds, schedules
from ppo_mx.config.schedules import Schedule
from ppo_mx.errors import InputError, RunError
from ppo_mx.parallel.hardware import prepare_mxnet_import
from ppo_mx.policy import Policy
from ppo_mx.run.callbacks import Iteration

__all__ = [
    "Config",
    "InputError",
    "Iteration",
    "Policy",
    "RunError",
    "Schedule",
    "evaluate",
    "load",
    "ppo_loss",
    "resume",
    "train",
]

# Modules that runs have saved may import the kinds of settings, and Schedule, from these.
sys.modules.update({f"{__name__}.settings": kinds, f"{__name__}.schedules": schedules})
prepare_mxnet_import()
