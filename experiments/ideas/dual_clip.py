"""Dual-clip PPO (Ye et al. 2020, arXiv:1912.09729).

With a negative advantage A, PPO's loss -r A grows with the ratio r, without bound. The second clip stops it at -c A.
"""

from dataclasses import dataclass
from typing import Any

import ppo_mx
from experiments.hyperparams.discrete import config as discrete


@dataclass(frozen=True, kw_only=True)
class DualClipConfig(ppo_mx.Config):
    dual_clip: float | ppo_mx.Schedule = 3.0
    """The upper clip on the probability ratio where the advantage is negative."""


def dual_clip_loss(F: Any, data: ppo_mx.LossData, config: DualClipConfig) -> dict[str, Any]:
    terms = ppo_mx.ppo_loss(F, data, config)
    ceiling = -data.dual_clip * data.advantages
    excess = (data.advantages < 0) * F.relu(terms["policy_loss"] - ceiling)
    return terms | {
        "loss": terms["loss"] - excess,
        "policy_loss": terms["policy_loss"] - excess,
        "dual_clip_fraction": excess > 0,
    }


def dual_clip(config: ppo_mx.Config) -> DualClipConfig:
    return config.extend(DualClipConfig, loss_function=dual_clip_loss)


config = dual_clip(discrete).replace(epsilon=0, label="dual clip")
