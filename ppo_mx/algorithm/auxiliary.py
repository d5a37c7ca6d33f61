"""The auxiliary phase of Phasic Policy Gradient (Cobbe et al. 2020, arXiv:2009.04416), on the network's own value.

It uses only the members of `Learner` that an update function may use.
"""

from typing import Any

import numpy as np

from ppo_mx.algorithm.learner import Learner
from ppo_mx.algorithm.loss import value_head
from ppo_mx.algorithm.minibatches import sequence_length
from ppo_mx.arrays import (
    GLOBAL_STATE,
    MASKS,
    OBSERVATIONS,
    SEQUENCE_POSITIONS,
    SEQUENCE_STARTS,
    STATES,
    Batch,
    LossData,
    Tensor,
)
from ppo_mx.config import Config

KEPT_FIELDS = (OBSERVATIONS, MASKS, STATES, GLOBAL_STATE, SEQUENCE_STARTS, SEQUENCE_POSITIONS, "value_targets")
Rollouts = list[list[Batch]]
"""For each rollout, the shards of the workers that collected it."""


def auxiliary_samples(batch: Batch) -> Batch:
    """Return what a buffer must keep of a batch to train on it later: the network's inputs, and the value targets.

    The inputs are the observations, and any masks, memory and global state.

    Args:
        batch: An iteration's samples.
    """
    return Batch({name: batch[name] for name in KEPT_FIELDS if name in batch})


def with_current_outputs(learner: Learner, samples: Batch) -> Batch:
    """Return the samples with the current policy as `old_outputs`, so that a loss's `data.kl` is the drift from it.

    Args:
        learner: The network in training.
        samples: They must have `observations`, and also `states` if the network has memory.
    """
    return samples | {"old_outputs": learner.predict(samples.observations, samples.get(STATES)).outputs}


def auxiliary_loss(F: Any, data: LossData, config: Config) -> dict[str, Tensor]:
    """Return the value's error without a clip, plus a KL that holds the policy where it was when the phase began."""
    error = value_head(config).error(F, data)
    loss = data.value_weight * error + config.clone_weight * data.kl
    return {"loss": loss, "auxiliary_value_loss": error, "auxiliary_kl": data.kl}


class AuxiliaryPhase:
    """Keeps `auxiliary_interval` rollouts, and then trains the value on all of them. Without the setting it is idle."""

    def __init__(self) -> None:
        self.rollouts: Rollouts = []
        """The buffer. It is replaced and never changed, since a snapshot shares it."""

    def store(self, learner: Learner, batch: Batch) -> None:
        """Store a rollout for the next phase. Targets are stored unscaled, since the reward scale changes."""
        if learner.config.auxiliary_interval:
            samples = auxiliary_samples(batch)
            samples.value_targets = samples.value_targets * learner.reward_scale
            self.rollouts = [*self.rollouts, [samples]]

    def run_if_due(self, learner: Learner) -> None:
        """Run the phase and empty the buffer, if that is full."""
        config = learner.config
        chunk_count = len(self.rollouts)
        if not config.auxiliary_interval or chunk_count < config.auxiliary_interval:
            return
        shards = []
        for rollout in self.rollouts:
            for stored in rollout:
                shard = with_current_outputs(learner, stored)
                shard.value_targets = shard.value_targets / learner.reward_scale
                shards.append(shard)
        self.rollouts = []

        # An epoch goes through chunks of a rollout's size, since one batch of all would triple the samples' memory.
        for _ in range(config.auxiliary_epochs):
            chunks_of_rows = _deal_into_chunks(shards, chunk_count, learner)
            for chunk in range(chunk_count):
                picked = [shard.take(chunks == chunk) for shard, chunks in zip(shards, chunks_of_rows, strict=True)]
                learner.fit(auxiliary_loss, Batch.join(picked), epochs=1)

    @staticmethod
    def merge(buffers: list[Rollouts]) -> Rollouts:
        """Join the ranks' buffers, rollout by rollout."""
        merged: Rollouts = [[] for _ in buffers[0]]
        for buffer in buffers:
            for all_shards, shards in zip(merged, buffer, strict=True):
                all_shards.extend(shards)
        return merged

    def restore(self, rollouts: Rollouts, rank: int, workers: int) -> None:
        """Take this rank's shards of a merged buffer."""
        self.rollouts = [shards[rank::workers] for shards in rollouts]


def _deal_into_chunks(shards: list[Batch], chunk_count: int, learner: Learner) -> list[np.ndarray]:
    """Return the chunk of each row of each shard. Sequences are shuffled and dealt like cards, so evenly."""
    chunks_of_rows = []
    dealt = 0
    for shard in shards:
        if SEQUENCE_POSITIONS in shard:
            sequences = shard[SEQUENCE_POSITIONS] // sequence_length(learner.config)
        else:
            sequences = np.arange(len(shard.value_targets))
        distinct, sequence_of_row = np.unique(sequences, return_inverse=True)
        order = learner.rng.permutation(len(distinct))
        chunks_of_rows.append((dealt + order[sequence_of_row]) % chunk_count)
        dealt += len(distinct)
    return chunks_of_rows
