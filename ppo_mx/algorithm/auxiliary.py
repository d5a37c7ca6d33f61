"""The auxiliary phase of Phasic Policy Gradient (Cobbe et al. 2020, arXiv:2009.04416), on the network's own value."""

from itertools import accumulate

import numpy as np

from ppo_mx.algorithm.learner import Learner
from ppo_mx.algorithm.loss import auxiliary_loss
from ppo_mx.algorithm.minibatches import sequence_length
from ppo_mx.arrays import GLOBAL_STATE, MASKS, OBSERVATIONS, SEQUENCE_POSITIONS, SEQUENCE_STARTS, STATES
from ppo_mx.fields import Batch
from ppo_mx.parallel.ranks import Ranks

INPUTS = (OBSERVATIONS, MASKS, STATES, GLOBAL_STATE, SEQUENCE_STARTS, SEQUENCE_POSITIONS)
Rollouts = list[list[Batch]]
"""For each rollout, the shares of the workers that collected it."""


class AuxiliaryPhase:
    def __init__(self) -> None:
        self.rollouts: Rollouts = []
        """Replaced and never changed, since a checkpoint in waiting shares it."""

    def keep(self, batch: Batch, reward_scale: float) -> None:
        """The scale moves before the phase comes, so the targets wait without it."""
        inputs = {name: batch[name] for name in INPUTS if name in batch}
        self.rollouts = [*self.rollouts, [Batch(inputs, value_targets=batch.value_targets * reward_scale)]]

    def run_if_due(self, learner: Learner, reward_scale: float) -> None:
        """An epoch deals the samples into lots of a rollout's size. One batch of all would triple their memory."""
        config, count = learner.config, len(self.rollouts)
        if count < config.auxiliary_interval:
            return
        shares = [
            share
            | {"old_outputs": learner.predict(share.observations, share.get(STATES)).outputs}
            | {"value_targets": share.value_targets / reward_scale}
            for rollout in self.rollouts
            for share in rollout
        ]
        self.rollouts = []
        for _ in range(config.auxiliary_epochs):
            orders = [_shuffled_sequences(share, learner) for share in shares]
            firsts = accumulate((order.max() + 1 for order in orders), initial=0)  # Dealt like cards, so evenly.
            lots = [(first + order) % count for order, first in zip(orders, firsts, strict=False)]
            for lot in range(count):
                picked = [share.take(dealt == lot) for share, dealt in zip(shares, lots, strict=True)]
                learner.fit(auxiliary_loss, Batch.join(picked), 1)

    def restore(self, rollouts: Rollouts, ranks: Ranks) -> None:
        self.rollouts = [shares[ranks.index :: ranks.count] for shares in rollouts]


def _shuffled_sequences(share: Batch, learner: Learner) -> np.ndarray:
    """For each row, the place of its sequence in a random order. Without memory a row is a sequence."""
    length = sequence_length(learner.config, SEQUENCE_POSITIONS in share)
    sequences = share[SEQUENCE_POSITIONS] // length if length else np.arange(len(share.value_targets))
    distinct, places = np.unique(sequences, return_inverse=True)
    return learner.rng.permutation(len(distinct))[places]


def merged_rollouts(of_each_rank: list[Rollouts]) -> Rollouts:
    return [[share for shares in rollout for share in shares] for rollout in zip(*of_each_rank, strict=True)]
