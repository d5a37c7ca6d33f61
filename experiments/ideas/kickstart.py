"""Kickstarting (Schmitt et al. 2018, arXiv:1803.03835), for Discrete actions.

The student plays, and is also pulled towards the actions that a trained teacher would take. The pull fades, so the
student can pass its teacher. The paper's student is IMPALA, and it also tunes the pull with a population.
"""

import functools
from dataclasses import dataclass
from typing import Any

from gymnasium.spaces import Discrete

import ppo_mx
from experiments.hyperparams.discrete import config as discrete


@dataclass(frozen=True, kw_only=True)
class KickstartConfig(ppo_mx.Config):
    teacher: str | None = None
    """A run folder with the same spaces, such as pretrained:breakout. None means pretrained:cartpole."""
    teacher_weight: float | ppo_mx.Schedule = ppo_mx.Schedule(1.0, 0.0)  # noqa: RUF009
    """The weight of the cross-entropy from the teacher's policy. With 0 this is plain PPO."""


@functools.cache
def load_teacher(run: str | None) -> ppo_mx.Policy:
    teacher = ppo_mx.load(run or "pretrained:cartpole")
    if not isinstance(teacher.action_space, Discrete) or teacher.has_memory:
        raise ppo_mx.InputError("This module needs a teacher with Discrete actions and no memory.")
    return teacher


def ask_teacher(rollout: ppo_mx.Rollout, config: KickstartConfig) -> None:
    logits = load_teacher(config.teacher).predict(rollout.observations, masks=rollout.get("action_masks")).outputs
    if logits.shape != rollout.outputs.shape:
        raise ppo_mx.InputError("The teacher's actions differ from this env's. Choose another with --teacher.")
    rollout.teacher_logits = logits


def kickstart_loss(F: Any, data: ppo_mx.LossData, config: KickstartConfig) -> dict[str, Any]:
    terms = ppo_mx.ppo_loss(F, data, config)
    cross_entropy = -F.sum(F.softmax(data.teacher_logits) * F.log_softmax(data.outputs), axis=1)
    return terms | {"loss": terms["loss"] + data.teacher_weight * cross_entropy, "teacher_loss": cross_entropy}


def kickstart(config: ppo_mx.Config) -> KickstartConfig:
    return config.extend(KickstartConfig, rollout_hook=ask_teacher, loss_function=kickstart_loss)


config = kickstart(discrete).replace(total_steps=4096, epsilon=0, label="kickstart")
