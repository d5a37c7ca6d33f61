"""Random network distillation (Burda et al. 2018, arXiv:1810.12894).

A predictor learns to copy a fixed random network. Its error is large in new states, and is an intrinsic reward.
That is divided by the running deviation of its returns, has a value head of its own, and goes on across episodes.
Unlike the paper's, our two networks are small and alike, and read the observations as the policy gets them.
The predictor is slowed by taking only one epoch, and by its rate.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

import ppo_mx
from experiments.hyperparams.continuous import config as continuous
from experiments.parts import Encoder
from ppo_mx.networks import ActorCritic, autograd, nd, nn


@dataclass(frozen=True, kw_only=True)
class RndConfig(ppo_mx.Config):
    bonus_weight: float = 0.5
    """The intrinsic advantages' weight. The extrinsic ones have a weight of 1. With 0 this is plain PPO."""
    intrinsic_gamma: float = 0.99
    predictor_rate: float = 1.0
    """The predictor's learning rate, as a fraction of the run's."""


class Novelty(nn.Block):
    def __init__(self, observation_shape: Any, config: RndConfig) -> None:
        super().__init__()
        self.predictor = Encoder(observation_shape, 16)
        self.target = Encoder(observation_shape, 16)
        self.target.collect_params().setattr("grad_req", "null")
        self.predictor.collect_params().setattr("lr_mult", config.predictor_rate)

    def forward(self, observations: Any) -> Any:
        return nd.mean(nd.square(self.predictor(observations) - self.target(observations)), axis=1)


def with_intrinsic_value(default_network: ActorCritic) -> ActorCritic:
    return default_network.add_head("intrinsic_values", nn.Dense(1, weight_initializer="zeros"), from_value=True)


def return_deviation(rewards: np.ndarray, valid: np.ndarray, gamma: float, state: dict[str, Any]) -> float:
    """Return the deviation of the discounted sums of past rewards, over the whole run."""
    returns = state.setdefault("returns", np.zeros(rewards.shape[1]))
    for row, stepped in zip(rewards, valid, strict=True):
        sums = gamma * returns[stepped] + row[stepped]
        returns[stepped] = sums
        state["moments"] = state.get("moments", 0) + np.array([len(sums), sums.sum(), sums @ sums])
    _, mean, mean_square = state["moments"] / state["moments"][0]
    return np.sqrt(max(mean_square - mean**2, 1e-12))


def endless_gae(rewards: Any, values: Any, values_after: Any, valid: Any, gamma: float, gae_lambda: float) -> Any:
    """Return GAE across the ends of episodes. It passes over the times at which a row took no step, as in a reset."""
    advantages = np.zeros(rewards.shape)
    for row in np.flatnonzero(valid.any(axis=0)):
        steps = np.s_[valid[:, row], row, None]
        next_values = np.vstack([values[steps][1:], values_after[steps][-1:]])
        never = np.zeros(next_values.shape, bool)
        advantages[steps] = ppo_mx.gae(rewards[steps], values[steps], next_values, never, never, gamma, gae_lambda)
    return advantages


def targets(rollout: ppo_mx.Rollout, config: RndConfig, state: Any, predict: Any, learner: Any) -> dict[str, Any]:
    valid = rollout.valid
    novelty = learner.block("novelty", Novelty)(learner.normalize(rollout.next_observations))
    novelty = novelty.asnumpy().reshape(valid.shape)
    rewards = novelty / return_deviation(novelty, valid, config.intrinsic_gamma, state)
    values = predict(rollout.observations, rollout.get("states")).intrinsic_values[..., 0]
    after = predict(rollout.next_observations, rollout.get("next_states")).intrinsic_values[..., 0]
    intrinsic = endless_gae(rewards, values, after, valid, config.intrinsic_gamma, learner.scheduled["gae_lambda"])
    plain = ppo_mx.gae_targets(rollout, config)
    advantages = plain["advantages"] + config.bonus_weight * intrinsic
    return plain | {"advantages": advantages, "intrinsic_targets": values + intrinsic}


def rnd_loss(F: Any, data: ppo_mx.LossData, config: RndConfig) -> dict[str, Any]:
    terms = ppo_mx.ppo_loss(F, data, config)
    error = F.square(data.intrinsic_values.reshape((-1,)) - data.intrinsic_targets)
    return terms | {"loss": terms["loss"] + data.value_weight * error}


def update(learner: ppo_mx.Learner, batch: ppo_mx.Batch) -> None:
    ppo_mx.ppo_update(learner, batch)
    novelty = learner.block("novelty", Novelty)
    for minibatch in learner.minibatches(batch, epochs=1):
        with autograd.record():
            loss = novelty(minibatch.next_observations).mean()
        loss.backward()
        learner.apply_gradients()
        learner.log({"novelty": loss})


def rnd(config: ppo_mx.Config) -> RndConfig:
    steps = {"advantage_function": targets, "loss_function": rnd_loss, "update_function": update}
    return config.extend(RndConfig, network_factory=with_intrinsic_value, **steps)


config = rnd(continuous).replace(
    env="MountainCarContinuous-v0",  # Only the goal pays, and each action has a small cost.
    total_steps=60_000,
    initial_log_std=-1.0,  # With this little noise, chance alone never reaches the goal.
    scale_rewards=False,  # It would magnify that cost.
    bonus_weight=5.0,
    predictor_rate=0.1,  # At the full rate, it would learn this small space at once.
    label="RND",
)
