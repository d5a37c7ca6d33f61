"""The densities of discrete choices. Adjacent choices with equally many options share each operator."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppo_mx.arrays import Tensor

Span = tuple[int, int]
"""A range of columns."""


@dataclass(frozen=True)
class Categoricals:
    """`count` independent choices. The methods take their (B, count x options) logits, and return (B,) sums."""

    count: int
    options: int
    action_columns: Span
    logit_columns: Span

    def log_prob(self, F: Any, logits: Tensor, actions: Tensor) -> Tensor:
        return self._sum_choices(F, F.pick(self._log_softmax(F, logits), actions.reshape((-1,))))

    def entropy(self, F: Any, logits: Tensor) -> Tensor:
        log_probs = self._log_softmax(F, logits)
        return -self._sum_choices(F, F.sum(F.exp(log_probs) * log_probs, axis=1))

    def kl(self, F: Any, old_logits: Tensor, logits: Tensor) -> Tensor:
        old = self._log_softmax(F, old_logits)
        new = self._log_softmax(F, logits)
        return self._sum_choices(F, F.sum(F.exp(old) * (old - new), axis=1))

    def best(self, scores: np.ndarray) -> np.ndarray:
        """Return the (B, count) options with the highest scores, on NumPy."""
        return scores.reshape(-1, self.count, self.options).argmax(axis=2)

    def log_legal_count(self, F: Any, masks: Tensor) -> Tensor:
        """Return the log of the number of legal joint choices."""
        return self._sum_choices(F, F.log(F.sum(self._row_for_each_choice(masks), axis=1)))

    def _log_softmax(self, F: Any, logits: Tensor) -> Tensor:
        # Any temperature picks MXNet's own kernel, which on a few columns is faster and more exact than oneDNN's.
        return F.log_softmax(self._row_for_each_choice(logits), temperature=1.0)

    def _row_for_each_choice(self, columns: Tensor) -> Tensor:
        if self.count == 1:
            return columns
        return columns.reshape((-1, self.options))

    def _sum_choices(self, F: Any, numbers: Tensor) -> Tensor:
        if self.count == 1:
            return numbers
        return F.sum(numbers.reshape((-1, self.count)), axis=1)


class Bernoullis(Categoricals):
    """Choices of two options, as in MultiBinary. A sigmoid of the log-odds is much faster than a softmax of two."""

    def log_prob(self, F: Any, logits: Tensor, actions: Tensor) -> Tensor:
        return -F.sum(_softplus(F, (1 - 2 * actions) * self._log_odds(F, logits)), axis=1)

    def entropy(self, F: Any, logits: Tensor) -> Tensor:
        log_odds = self._log_odds(F, logits)
        return F.sum(_softplus(F, log_odds) - F.Activation(log_odds, "sigmoid") * log_odds, axis=1)

    def kl(self, F: Any, old_logits: Tensor, logits: Tensor) -> Tensor:
        old = self._log_odds(F, old_logits)
        new = self._log_odds(F, logits)
        return F.sum(F.Activation(old, "sigmoid") * (old - new) + (_softplus(F, new) - _softplus(F, old)), axis=1)

    def best(self, scores: np.ndarray) -> np.ndarray:
        return scores[:, 1::2] > scores[:, ::2]

    def _log_odds(self, F: Any, logits: Tensor) -> Tensor:
        """Return (B, count): each second logit, less the first."""
        signs = F.arange(-1, 2, step=2).expand_dims(1)
        return F.dot(self._row_for_each_choice(logits), signs).reshape((-1, self.count))


def _softplus(F: Any, numbers: Tensor) -> Tensor:
    return F.Activation(numbers, "softrelu")


def group_choices(sizes: Sequence[int]) -> list[Categoricals]:
    """Return the groups of an action whose choices have these numbers of options."""
    groups = []
    action = 0
    logit = 0
    for options, equal in itertools.groupby(sizes):
        count = len(list(equal))
        kind = Categoricals
        if options == 2 and count > 1:
            kind = Bernoullis
        groups.append(kind(count, options, (action, action + count), (logit, logit + count * options)))
        action += count
        logit += count * options
    return groups
