"""The intrinsic curiosity module, ICM (Pathak et al. 2017, arXiv:1705.05363).

An inverse model guesses the action from the features of two observations, so an encoder learns what the agent can
affect. A forward model predicts the next features from the action, and its error is added to the reward.

The paper trains these along with A3C. Here they get one epoch after PPO's, with an optimiser of their own, and are
narrower. The paper has only Discrete actions: any others are taken as numbers, with a squared error.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from gymnasium.spaces import Discrete, Space

import ppo_mx
from experiments.hyperparams.continuous import config as continuous
from experiments.parts import Encoder, dense_layers
from ppo_mx.networks import autograd, nd, nn

FEATURES = 32


@dataclass(frozen=True, kw_only=True)
class IcmConfig(ppo_mx.Config):
    curiosity_weight: float = 0.01
    """The reward for each unit of the forward model's loss, the paper's eta. With 0 this is plain PPO."""
    forward_share: float = 0.2
    """The forward model's weight in the module's loss, the paper's beta. The inverse model's is 1 - beta."""


class Curiosity(nn.Block):
    def __init__(self, observation_shape: Any, action_space: Space, action_width: int) -> None:
        super().__init__()
        self.choices = int(action_space.n) if isinstance(action_space, Discrete) else 0
        self.encoder = Encoder(observation_shape, FEATURES)
        self.inverse_model = dense_layers(self.choices or action_width)
        self.forward_model = dense_layers(FEATURES)

    def forward(self, observations: Any, actions: Any, next_observations: Any) -> tuple[Any, Any]:
        """Return the (B,) losses of the inverse model and of the forward model."""
        features = self.encoder(observations)
        next_features = self.encoder(next_observations)
        guesses = self.inverse_model(nd.concat(features, next_features, dim=1))
        if self.choices:
            actions = nd.one_hot(actions.reshape((-1,)), self.choices)
            inverse_loss = -nd.sum(actions * nd.log_softmax(guesses), axis=1)
        else:
            inverse_loss = 0.5 * nd.sum(nd.square(guesses - actions), axis=1)
        predicted = self.forward_model(nd.concat(features, actions, dim=1))
        return inverse_loss, 0.5 * nd.sum(nd.square(predicted - next_features), axis=1)


def curiosity_of(learner: ppo_mx.Learner, actions: Any) -> Curiosity:
    return learner.block("curiosity", partial(Curiosity, action_width=actions.shape[-1]))


def add_curiosity(rollout: ppo_mx.Rollout, learner: ppo_mx.Learner) -> dict[str, float]:
    actions = nd.array(rollout.actions).reshape((rollout.rewards.size, -1))
    observations = learner.normalize(rollout.observations)
    _, errors = curiosity_of(learner, actions)(observations, actions, learner.normalize(rollout.next_observations))
    bonus = learner.config.curiosity_weight * errors.asnumpy().reshape(rollout.rewards.shape)
    rollout.rewards += bonus
    return {"curiosity_reward": bonus[rollout.valid].mean()}


def update(learner: ppo_mx.Learner, batch: ppo_mx.Batch) -> None:
    ppo_mx.ppo_update(learner, batch)
    curiosity = curiosity_of(learner, batch.actions)
    share = learner.config.forward_share
    for minibatch in learner.minibatches(batch, epochs=1):
        with autograd.record():
            inverse, forward = curiosity(minibatch.observations, minibatch.actions, minibatch.next_observations)
            loss = ((1 - share) * inverse + share * forward).mean()
        loss.backward()
        learner.apply_gradients()
        learner.log({"inverse_loss": inverse, "forward_loss": forward})


def icm(config: ppo_mx.Config) -> IcmConfig:
    return config.extend(IcmConfig, rollout_hook=add_curiosity, update_function=update)


config = icm(continuous).replace(
    env="MountainCarContinuous-v0",  # Only the goal pays, and each action has a small cost.
    total_steps=60_000,
    initial_log_std=-1.0,  # With this little noise, chance alone never reaches the goal.
    scale_rewards=False,  # It would magnify that cost.
    curiosity_weight=1.0,
    label="ICM",
)
