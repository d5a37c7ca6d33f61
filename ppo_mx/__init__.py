"""Proximal Policy Optimization on MXNet Gluon.

The names in `__all__` and the blocks in `ppo_mx.networks` are the public interface.
Importing this package prepares MXNet's import without making it.
"""

from ppo_mx.api import load, resume, train
from ppo_mx.config.schedules import Schedule
from ppo_mx.config.settings import Config
from ppo_mx.errors import InputError, RunError
from ppo_mx.parallel import hardware as runtime
from ppo_mx.policy import Policy
from ppo_mx.run.callbacks import Iteration

__all__ = ["Config", "InputError", "Iteration", "Policy", "RunError", "Schedule", "load", "resume", "train"]

runtime.prepare_mxnet_import()
