"""MXNet: a block's weights, its outputs and gradients, and the optimisers. Nothing here knows PPO."""

from ppo_mx.backend.compiled.backend import Compiled
from ppo_mx.backend.eager import Eager
from ppo_mx.backend.interface import Backend
from ppo_mx.backend.model import Model


def open_backend(model: Model, eager: bool = False, bfloat16: bool = False) -> Backend:
    """A stored graph has no block to run eagerly."""
    return Eager(model) if eager and model.block is not None else Compiled(model, bfloat16)
