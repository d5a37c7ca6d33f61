"""The distribution of a whole action: densities on MXNet, and sampling on NumPy, whose generators we control."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from ppo_mx.algorithm.sampler import Sampler
from ppo_mx.arrays import Tensor

ILLEGAL_LOGIT = -1e9  # Finite, since 0 x infinity would make the entropy NaN.


def log_softmax(F: Any, logits: Tensor) -> Tensor:
    """Any temperature picks MXNet's own kernel, which on a few columns is faster and more exact than oneDNN's."""
    return F.log_softmax(logits, temperature=1.0)


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def _columns(F: Any, table: Tensor, begin: int, end: int, width: int) -> Tensor:
    """The last slice is open, so that a table which is too wide shows in the result's shape."""
    if (begin, end) == (0, width):
        return table
    return F.slice_axis(table, axis=1, begin=begin, end=None if end == width else end)


def _row_sums(F: Any, table: Tensor) -> Tensor:
    """Of (B,) or (B, size)."""
    return F.sum(table.reshape((0, -1)), axis=1)


class ActionDistribution:
    """Independent categorical choices, and then a continuous distribution. Either may be missing.

    `outputs` is (B, P): each choice's logits, and then each of the continuous parameters.
    `actions` is (B, K): the choices, and then the raw continuous sample.
    """

    def __init__(self, sizes: Sequence[int], sampler: Sampler | None = None) -> None:
        self.sizes, self.sampler = list(sizes), sampler
        self._sizes = np.array(sizes, float)
        self.continuous = cast(Any, sampler and sampler.distribution)
        self.real_count: int = self.continuous.size if sampler else 0
        self.spans = list(itertools.pairwise([0, *itertools.accumulate(sizes)]))
        self.logit_count = sum(sizes)
        names = self.continuous.parameter_names if sampler else ()
        self.parameter_spans = dict(zip(names, self._continuous_spans(len(names)), strict=True))
        self.width = self.logit_count + self.real_count * len(names)
        self.network_outputs: int = self.logit_count + (
            self.real_count and self.real_count * self.continuous.outputs_per_action
        )

    def _continuous_spans(self, count: int) -> list[tuple[int, int]]:
        return list(itertools.pairwise(self.logit_count + self.real_count * index for index in range(count + 1)))

    def split_network_outputs(self, F: Any, outputs: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The logits if there are any, and what the continuous distribution makes its parameters from."""
        spans = [(0, self.logit_count)] * bool(self.sizes), self._continuous_spans(self.continuous.outputs_per_action)
        logits, others = ([_columns(F, outputs, *span, self.network_outputs) for span in each] for each in spans)
        return logits, others

    def _log_softmaxes(self, F: Any, outputs: Tensor) -> list[Tensor]:
        return [log_softmax(F, _columns(F, outputs, *span, self.width)) for span in self.spans]

    def _parameters(self, F: Any, outputs: Tensor) -> list[Tensor]:
        return [_columns(F, outputs, *span, self.width) for span in self.parameter_spans.values()]

    def masked(self, F: Any, outputs: Tensor, masks: Tensor | None) -> Tensor:
        """The other methods take outputs that have been through this."""
        if masks is None:
            return outputs
        logits = F.where(
            masks, _columns(F, outputs, 0, self.logit_count, self.width), F.ones_like(masks) * ILLEGAL_LOGIT
        )
        return F.concat(logits, *self._parameters(F, outputs), dim=1) if self.real_count else logits

    def log_prob(
        self, F: Any, outputs: Tensor, actions: Tensor, epsilon: Tensor | None = None, masks: Tensor | None = None
    ) -> Tensor:
        """(B,). An `epsilon` above 0 gives (1 - epsilon) softmax + epsilon / A, for A legal joint choices."""
        terms, count = [], len(self.sizes) + self.real_count
        if self.sizes:
            picked = [
                F.pick(log_softmax, _columns(F, actions, choice, choice + 1, count).reshape((-1,)))
                for choice, log_softmax in enumerate(self._log_softmaxes(F, outputs))
            ]
            terms.append(_total(picked) if epsilon is None else self._mixed(F, _total(picked), epsilon, masks))
        if self.real_count:
            samples = _columns(F, actions, len(self.sizes), count, count)
            terms.append(_row_sums(F, self.continuous.log_prob(F, samples, *self._parameters(F, outputs))))
        return _total(terms)

    def _mixed(self, F: Any, log_prob: Tensor, epsilon: Tensor, masks: Tensor | None) -> Tensor:
        log_count: Any = sum(map(math.log, self.sizes))
        if masks is not None:
            log_count = _total(
                [F.log(F.sum(_columns(F, masks, *span, self.logit_count), axis=1)) for span in self.spans]
            )
        # Summed in log space, which is safe for tiny probabilities and for many joint choices.
        from_uniform = F.log(epsilon) - log_count
        odds = F.elemwise_add(log_prob, F.log1p(-epsilon) - from_uniform)
        return F.elemwise_add(from_uniform, F.Activation(odds, "softrelu"))

    def entropy(self, F: Any, outputs: Tensor) -> Tensor:
        """(B,). That of the policy itself, whatever epsilon is."""
        terms = [-F.sum(F.exp(log_softmax) * log_softmax, axis=1) for log_softmax in self._log_softmaxes(F, outputs)]
        if self.real_count:
            terms.append(_row_sums(F, self.continuous.entropy(F, *self._parameters(F, outputs))))
        return _total(terms)

    def kl(self, F: Any, old_outputs: Tensor, outputs: Tensor) -> Tensor:
        """(B,). KL(old, new) of the policy itself, whatever epsilon is."""
        pairs = zip(self._log_softmaxes(F, old_outputs), self._log_softmaxes(F, outputs), strict=True)
        terms = [F.sum(F.exp(old) * (old - new), axis=1) for old, new in pairs]
        if self.real_count:
            old, new = self._parameters(F, old_outputs), self._parameters(F, outputs)
            terms.append(_row_sums(F, self.continuous.kl(F, old, new)))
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
    ) -> tuple[np.ndarray, np.ndarray]:
        """The actions as the loss reads them, and squashed for the env. Choices are uniform with chance `epsilon`."""
        count, parameters = len(self.sizes), [outputs[:, begin:end] for begin, end in self.parameter_spans.values()]
        if self.sampler and not count:
            return self.sampler.draw(parameters, rng, greedy, noise)
        actions = np.empty((len(outputs), count + self.real_count), np.float32)
        if count:
            logits = outputs[:, : self.logit_count]
            scores = logits if greedy else logits + rng.gumbel(size=logits.shape)
            scores = scores if masks is None else np.where(masks, scores, -np.inf)
            for choice, (begin, end) in enumerate(self.spans):
                actions[:, choice] = scores[:, begin:end].argmax(axis=1)
            if epsilon:
                explores, fractions = rng.random((len(actions), 1)) < epsilon, rng.random((len(actions), count))
                np.copyto(actions[:, :count], self._uniform(fractions, masks), where=explores)
        if not self.sampler:
            return actions, actions
        squashed = actions.copy()
        actions[:, count:], squashed[:, count:] = self.sampler.draw(parameters, rng, greedy, noise)
        return actions, squashed

    def _uniform(self, fractions: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        if masks is None:
            return np.floor(fractions * self._sizes)
        legal_so_far = [np.cumsum(masks[:, begin:end], axis=1) for begin, end in self.spans]
        pairs = zip(legal_so_far, fractions.T, strict=True)
        return np.stack(
            [(counts <= (fraction * counts[:, -1])[:, None]).sum(axis=1) for counts, fraction in pairs], axis=1
        )
