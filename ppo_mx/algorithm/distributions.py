"""The action distribution: densities on MXNet, and sampling on NumPy, whose generators we control."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ppo_mx.algorithm.loss import Tensor

LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
ILLEGAL_LOGIT = -1e9  # Finite, since 0 x infinity would make the entropy NaN.


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def _columns(F: Any, table: Tensor, begin: int, end: int, width: int) -> Tensor:
    return table if (begin, end) == (0, width) else F.slice_axis(table, axis=1, begin=begin, end=end)


class Distribution:
    """Independent categorical choices, and then a diagonal Gaussian. Either may be missing.

    `outputs` is (B, P): each choice's logits, the means, and the log standard deviations.
    `actions` is (B, K): the choices, and the Gaussian's raw sample. Squashing that is the env's side
    of the bargain, and its Jacobian would cancel in the ratio.
    """

    def __init__(self, sizes: Sequence[int], real_count: int = 0) -> None:
        self.sizes, self.real_count = list(sizes), real_count
        self.spans = list(itertools.pairwise([0, *itertools.accumulate(sizes)]))
        self.logit_count = sum(sizes)
        self.network_outputs = self.logit_count + real_count
        self.width = self.network_outputs + real_count

    def _log_softmaxes(self, F: Any, outputs: Tensor) -> list[Tensor]:
        # Any temperature picks MXNet's own kernel, which on a few columns is faster and more exact than oneDNN's.
        return [F.log_softmax(_columns(F, outputs, *span, self.width), temperature=1.0) for span in self.spans]

    def _gaussian(self, F: Any, outputs: Tensor) -> tuple[Tensor, Tensor]:
        edges = itertools.pairwise((self.logit_count, self.network_outputs, self.width))
        means, log_stds = (_columns(F, outputs, begin, end, self.width) for begin, end in edges)
        return means, log_stds

    def masked(self, F: Any, outputs: Tensor, masks: Tensor | None) -> Tensor:
        """The other methods take outputs that have been through this."""
        if masks is None:
            return outputs
        logits = F.where(
            masks, _columns(F, outputs, 0, self.logit_count, self.width), F.ones_like(masks) * ILLEGAL_LOGIT
        )
        return F.concat(logits, *self._gaussian(F, outputs), dim=1) if self.real_count else logits

    def log_prob(
        self, F: Any, outputs: Tensor, actions: Tensor, epsilon: Tensor | None = None, masks: Tensor | None = None
    ) -> Tensor:
        """(B,). With `epsilon`, the choices have (1 - epsilon) softmax + epsilon / A, for A legal joint choices."""
        terms, count = [], len(self.sizes) + self.real_count
        if self.sizes:
            picked = [
                F.pick(log_softmax, _columns(F, actions, choice, choice + 1, count).reshape((-1,)))
                for choice, log_softmax in enumerate(self._log_softmaxes(F, outputs))
            ]
            terms.append(_total(picked) if epsilon is None else self._mixed(F, _total(picked), epsilon, masks))
        if self.real_count:
            means, log_stds = self._gaussian(F, outputs)
            deviations = (_columns(F, actions, len(self.sizes), count, count) - means) * F.exp(-log_stds)
            terms.append(F.sum(-0.5 * F.square(deviations) - log_stds - LOG_SQRT_TWO_PI, axis=1))
        return _total(terms)

    def _mixed(self, F: Any, log_prob: Tensor, epsilon: Tensor, masks: Tensor | None) -> Tensor:
        log_count: Any = sum(map(math.log, self.sizes))
        if masks is not None:
            log_count = _total(
                [F.log(F.sum(_columns(F, masks, *span, self.logit_count), axis=1)) for span in self.spans]
            )
        from_policy, from_uniform = log_prob + F.log1p(-epsilon), F.log(epsilon) - log_count
        # Summed in log space, which is exact at epsilon 0 and 1 and safe for tiny probabilities.
        larger = F.stop_gradient(F.maximum(from_policy, from_uniform))
        return larger + F.log(F.exp(from_policy - larger) + F.exp(from_uniform - larger))

    def entropy(self, F: Any, outputs: Tensor) -> Tensor:
        """(B,). That of the policy itself, whatever epsilon is."""
        terms = [-F.sum(F.exp(log_softmax) * log_softmax, axis=1) for log_softmax in self._log_softmaxes(F, outputs)]
        if self.real_count:
            terms.append(F.sum(self._gaussian(F, outputs)[1] + (0.5 + LOG_SQRT_TWO_PI), axis=1))
        return _total(terms)

    def kl(self, F: Any, old_outputs: Tensor, outputs: Tensor) -> Tensor:
        """(B,). KL(old, new) of the policy itself, whatever epsilon is."""
        pairs = zip(self._log_softmaxes(F, old_outputs), self._log_softmaxes(F, outputs), strict=True)
        terms = [F.sum(F.exp(old) * (old - new), axis=1) for old, new in pairs]
        if self.real_count:
            (old_means, old_log_stds), (means, log_stds) = self._gaussian(F, old_outputs), self._gaussian(F, outputs)
            spread = (F.exp(2 * old_log_stds) + F.square(old_means - means)) * F.exp(-2 * log_stds)
            terms.append(F.sum(log_stds - old_log_stds + 0.5 * spread - 0.5, axis=1))
        return _total(terms)

    def apply_masks(self, outputs: np.ndarray, masks: np.ndarray) -> None:
        """`masked`, in place and on NumPy."""
        outputs[:, : self.logit_count][~masks] = ILLEGAL_LOGIT

    def sample(
        self,
        outputs: np.ndarray,
        rng: np.random.Generator,
        epsilon: float = 0.0,
        greedy: bool = False,
        masks: np.ndarray | None = None,
        noise: np.ndarray | None = None,
    ) -> np.ndarray:
        """Choices are uniform with chance `epsilon`. `noise` takes the place of the Gaussian's own."""
        count = len(self.sizes)
        actions = np.empty((len(outputs), count + self.real_count), np.float32)
        if count:
            logits = outputs[:, : self.logit_count]
            scores = logits if greedy else logits + rng.gumbel(size=logits.shape)
            scores = scores if masks is None else np.where(masks, scores, -np.inf)
            for choice, (begin, end) in enumerate(self.spans):
                actions[:, choice] = scores[:, begin:end].argmax(axis=1)
            if epsilon:
                explores = rng.random((len(actions), 1)) < epsilon
                np.copyto(actions[:, :count], self._uniform(rng.random((len(actions), count)), masks), where=explores)
        if self.real_count:
            means, log_stds = outputs[:, self.logit_count : self.network_outputs], outputs[:, self.network_outputs :]
            if noise is None and not greedy:
                noise = np.exp(log_stds) * rng.standard_normal(means.shape, dtype=np.float32)
            actions[:, count:] = means if noise is None else means + noise
        return actions

    def _uniform(self, fractions: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        if masks is None:
            return np.floor(fractions * self.sizes)
        legal_so_far = [np.cumsum(masks[:, begin:end], axis=1) for begin, end in self.spans]
        pairs = zip(legal_so_far, fractions.T, strict=True)
        return np.stack(
            [(counts <= (fraction * counts[:, -1])[:, None]).sum(axis=1) for counts, fraction in pairs], axis=1
        )
