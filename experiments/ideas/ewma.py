"""PPO-EWMA (Hilton, Cobbe and Schulman 2021, arXiv:2110.00641).

PPO's old policy has two jobs: it corrects for who acted, and it is what the new policy must stay close to. Here a
proximal policy has the second, and its weights are a running mean of the network's after each gradient step:

    objective = (proximal / behaviour) min(r A, clip(r) A), where r = policy / proximal

The authors' code caps policy / behaviour at 100, and we cap proximal / behaviour. Our mean is not begun again after
an auxiliary phase, and the advantages are standardised as in plain PPO, with no running standard deviation.
"""

from dataclasses import dataclass
from typing import Any

import ppo_mx
from experiments.hyperparams.discrete import config as discrete
from experiments.parts import move_towards
from ppo_mx.networks import autograd, nd

LARGEST_WEIGHT = 100


@dataclass(frozen=True, kw_only=True)
class EwmaConfig(ppo_mx.Config):
    proximal_decay: float = 0.889
    """The decay of the proximal policy's moving average, per gradient step. Its mean age is decay / (1 - decay)."""


def decoupled(data: ppo_mx.LossData, proximal_log_probs: Any) -> ppo_mx.LossData:
    """Return the data on which PPO's loss is the decoupled one. A positive weight can move inside its minimum."""
    weights = nd.minimum(nd.exp(proximal_log_probs - data.old_log_probs), LARGEST_WEIGHT)
    return data | {"old_log_probs": proximal_log_probs, "advantages": weights * data.advantages}


def update(learner: ppo_mx.Learner, batch: ppo_mx.Batch) -> None:
    proximal = learner.copy_network("proximal")
    for minibatch in learner.minibatches(batch):
        proximal_log_probs = learner.forward(minibatch, network=proximal).log_probs
        with autograd.record():
            data = decoupled(learner.forward(minibatch), proximal_log_probs)
            loss = learner.loss(data)["loss"].mean()
        loss.backward()
        learner.apply_gradients()

        total_weight = 1 + learner.config.proximal_decay * learner.state.get("total_weight", 1.0)
        learner.state["total_weight"] = total_weight
        move_towards(proximal, learner.network, 1 / total_weight)


def ewma(config: ppo_mx.Config) -> EwmaConfig:
    return config.extend(EwmaConfig, update_function=update, fresh_advantages=False)


# With one step on each small rollout, plain PPO's ratio is always 1, and its clip holds nothing back.
config = ewma(discrete).replace(
    total_steps=30_000, horizon=8, epochs=1, learning_rate=0.01, epsilon=0, label="PPO-EWMA"
)
