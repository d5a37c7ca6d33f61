"""Contrastive representations, CURL (Srinivas, Laskin and Abbeel 2020, arXiv:2004.04136), with random crops.

Each image is shifted twice. The policy's trunk encodes one view, the query, and a slow copy of that trunk encodes the
other, the key. A query must pick its own key among all of the minibatch's, by the score q W k.

The paper adds this to SAC and Rainbow, which then learn from the shifted images too. Here PPO's loss sees the true
ones, so that its ratio stays right. With several workers, a query sees only the keys of its own.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import ppo_mx
from experiments.hyperparams.discrete import config as discrete
from experiments.parts import move_towards, shifted
from experiments.small_envs import Catch
from ppo_mx.networks import autograd, nd, nn


@dataclass(frozen=True, kw_only=True)
class CurlConfig(ppo_mx.Config):
    contrastive_weight: float | ppo_mx.Schedule = 0.1
    """The weight of the contrastive term. With 0 this is plain PPO."""
    key_rate: float = 0.05
    """The fraction by which the key encoder moves towards the policy's trunk at each gradient step."""
    view_shift: int = 3
    """A view is shifted by up to this many pixels in each direction."""


def contrastive_loss(queries: Any, keys: Any, bilinear: Any) -> Any:
    """Return InfoNCE for each of B queries. Its own key is on the diagonal of the (B, B) scores."""
    scores = nd.dot(queries, bilinear(keys), transpose_b=True)
    return -nd.pick(nd.log_softmax(scores), nd.contrib.arange_like(scores, axis=0))


def update(learner: ppo_mx.Learner, batch: ppo_mx.Batch) -> None:
    config = learner.config
    key_network = learner.copy_network("keys")
    for _ in range(config.epochs):
        views = {
            "query_observations": shifted(batch.observations, config.view_shift, learner.rng),
            "key_observations": shifted(batch.observations, config.view_shift, learner.rng),
        }
        for minibatch in learner.minibatches(batch | views, epochs=1):
            keys = learner.forward(minibatch, network=key_network, observations=minibatch.key_observations).features
            bilinear = learner.block("bilinear", partial(nn.Dense, keys.shape[1], use_bias=False))
            with autograd.record():
                data = learner.forward(minibatch)
                queries = learner.forward(minibatch, observations=minibatch.query_observations).features
                contrastive = contrastive_loss(queries, keys, bilinear)
                loss = (learner.loss(data)["loss"] + data.contrastive_weight * contrastive).mean()
            loss.backward()
            learner.apply_gradients()
            learner.log({"contrastive_loss": contrastive})
            move_towards(key_network, learner.network, config.key_rate)


def curl(config: ppo_mx.Config) -> CurlConfig:
    return config.extend(CurlConfig, update_function=update, fresh_advantages=False)


config = curl(discrete).replace(
    env_factory=Catch,
    total_steps=40_000,
    epsilon=0,
    epochs=4,
    normalize_pictures=False,  # Statistics for each pixel would not move with the image.
    label="CURL",
)
