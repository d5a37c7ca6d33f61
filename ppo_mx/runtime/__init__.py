"""Everything that runs on MXNet: a block's weights, its outputs and gradients, and the optimisers.

A `Model` holds a block and its weights, and a `Runtime` computes with it. `Eager` is the runtime in plain Gluon.
`Compiled` is the fast path, which gives the same numbers within rounding. Nothing here knows PPO.
"""

from ppo_mx.runtime.compiled import Compiled
from ppo_mx.runtime.eager import Eager, Forward, Gradient, Loss, Runtime
from ppo_mx.runtime.model import Model

__all__ = ["Compiled", "Eager", "Forward", "Gradient", "Loss", "Runtime", "open_runtime"]


def open_runtime(model: Model, eager: bool = False, bfloat16: bool = False) -> Runtime:
    """Return a runtime for the model. A stored graph has no block to run eagerly, so it is always compiled."""
    if eager and model.block is not None:
        return Eager(model)
    return Compiled(model, bfloat16)
