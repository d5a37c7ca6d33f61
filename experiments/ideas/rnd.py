"""Random network distillation (Burda et al. 2018, arXiv:1810.12894), on a task where only the goal pays.

A predictor learns to copy a fixed random network. Its error is large in states that are new, and is paid as a bonus.
"""

from dataclasses import dataclass
from typing import Any

import ppo_mx
from experiments.hyperparams.continuous import config as continuous
from ppo_mx.networks import MlpActorCritic, nn


@dataclass(frozen=True, kw_only=True)
class RndConfig(ppo_mx.Config):
    bonus_weight: float = 0.2
    """The mean bonus of a step. With 0 this is plain PPO."""


def embedding() -> Any:
    layers = nn.HybridSequential()
    layers.add(nn.Dense(64, activation="relu"), nn.Dense(64, activation="relu"), nn.Dense(16))
    return layers


class WithNovelty(MlpActorCritic):
    def __init__(self, num_outputs: int) -> None:
        super().__init__(num_outputs)
        self.predictor, self.target = embedding(), embedding()
        self.target.collect_params().setattr("grad_req", "null")

    def hybrid_forward(self, F: Any, observations: Any) -> tuple[Any, ...]:
        novelty = F.mean(F.square(self.predictor(observations) - self.target(observations)), axis=1)
        return *super().hybrid_forward(F, observations), {"novelty": novelty}


def add_bonus(rollout: Any, predict: Any, config: RndConfig) -> None:
    novelty = predict(rollout.next_observations).novelty
    rollout.rewards += config.bonus_weight * novelty / (novelty.mean() + 1e-12)


def rnd_loss(F: Any, data: Any, config: RndConfig) -> dict[str, Any]:
    terms = ppo_mx.ppo_loss(F, data, config)
    return terms | {"loss": terms["loss"] + data.novelty, "novelty": data.novelty}


config = RndConfig(**vars(continuous)).replace(
    env="MountainCarContinuous-v0",
    total_steps=100_000,
    initial_log_std=-1.0,  # With this little noise, chance alone never reaches the goal.
    network_factory=WithNovelty,
    rollout_hook=add_bonus,
    loss_function=rnd_loss,
    label="RND",
)
