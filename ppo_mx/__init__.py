"""Proximal Policy Optimization on MXNet Gluon.

The names in `__all__` of this package, `ppo_mx.networks` and `ppo_mx.distributions` are the public interface.
Importing this package prepares MXNet's import without making it.
"""

from ppo_mx.algorithm.auxiliary import auxiliary_samples, with_current_outputs
from ppo_mx.algorithm.learner import Learner, ppo_update
from ppo_mx.algorithm.loss import approximate_kl, clipped_surrogate_loss, log_ratio, ppo_loss, value_loss
from ppo_mx.algorithm.rollout import Rollout, gae, gae_targets
from ppo_mx.analysis.results import Results, results
from ppo_mx.api import evaluate, load, resume, train
from ppo_mx.arrays import Batch, LossData, Minibatch, Prediction
from ppo_mx.config import Config
from ppo_mx.config.schedules import Schedule
from ppo_mx.errors import InputError, RunError
from ppo_mx.parallel.hardware import prepare_mxnet_import
from ppo_mx.policy import Policy
from ppo_mx.run.callbacks import Iteration

__all__ = [
    "Batch",
    "Config",
    "InputError",
    "Iteration",
    "Learner",
    "LossData",
    "Minibatch",
    "Policy",
    "Prediction",
    "Results",
    "Rollout",
    "RunError",
    "Schedule",
    "approximate_kl",
    "auxiliary_samples",
    "clipped_surrogate_loss",
    "evaluate",
    "gae",
    "gae_targets",
    "load",
    "log_ratio",
    "ppo_loss",
    "ppo_update",
    "results",
    "resume",
    "train",
    "value_loss",
    "with_current_outputs",
]

prepare_mxnet_import()
