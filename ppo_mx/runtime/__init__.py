"""MXNet: a block's weights, its outputs and gradients, and the optimisers. Nothing here knows PPO."""

from ppo_mx.runtime.compiled.runtime import Compiled
from ppo_mx.runtime.eager import Eager
from ppo_mx.runtime.interface import Runtime
from ppo_mx.runtime.model import Model

__all__ = ["Compiled", "Eager", "open_runtime"]


def open_runtime(model: Model, eager: bool = False, bfloat16: bool = False) -> Runtime:
    """A stored graph has no block to run eagerly."""
    return Eager(model) if eager and model.block is not None else Compiled(model, bfloat16)
