"""The distribution of a whole action: densities on MXNet, and sampling on NumPy, whose generators we control."""

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from ppo_mx.algorithm.choices import Categoricals, Span, group_choices
from ppo_mx.arrays import Shapes, Tensor
from ppo_mx.distributions import Distribution
from ppo_mx.errors import InputError, RunError
from ppo_mx.runtime import Runtime, open_runtime
from ppo_mx.runtime.engine import mx
from ppo_mx.runtime.graph import Graph
from ppo_mx.runtime.model import Function, Model, without_prints_and_breakpoints

ILLEGAL_LOGIT = -1e9  # Finite, since 0 x infinity would make the entropy NaN.
LARGEST_FLOAT = np.finfo(np.float64).max
NOISE = "noise:"
SAMPLED = ["samples", "actions"]
DETERMINISTIC = ["deterministic_samples", "deterministic_actions"]


class ActionDistribution:
    """Independent categorical choices, and then a continuous distribution. Either may be missing.

    `outputs` is (B, P): each choice's logits, and then each of the continuous parameters.
    `actions` is (B, K): the choices, and then the raw continuous sample.
    """

    def __init__(self, sizes: Sequence[int], sampler: "Sampler | None" = None) -> None:
        self.sizes = list(sizes)
        self.sampler = sampler
        self.spans = list(itertools.pairwise([0, *itertools.accumulate(sizes)]))
        """Those of each choice's logits."""
        self._groups = group_choices(sizes)
        self.logit_count = sum(sizes)
        self.width = self.logit_count
        """P."""
        self.network_outputs = self.logit_count
        """How many numbers the network gives, from which the `outputs` are made."""
        self.continuous: Any = None
        self.real_count = 0
        self.parameter_spans: dict[str, Span] = {}
        self.noise_interval: int | None = None
        if sampler:
            self.continuous = sampler.distribution
            self.real_count = self.continuous.size
            names = self.continuous.parameter_names
            self.parameter_spans = dict(zip(names, self._continuous_spans(len(names)), strict=True))
            self.width += self.real_count * len(names)
            self.network_outputs += self.real_count * self.continuous.outputs_per_action
            self.noise_interval = self.continuous.noise_interval
        self._float_sizes = np.array(sizes, float)

    def sample(
        self,
        outputs: np.ndarray,
        rng: np.random.Generator,
        epsilon: float = 0.0,
        greedy: bool = False,
        masks: np.ndarray | None = None,
        noise: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return actions as the loss reads them, and squashed for the env. Choices are uniform with chance epsilon."""
        if self.sampler is None:
            choices = self._choose(outputs, rng, epsilon, greedy, masks)
            return choices, choices
        if not self.sizes:
            return self.sampler.draw(self._parameter_arrays(outputs), rng, greedy, noise)
        choices = self._choose(outputs, rng, epsilon, greedy, masks)
        samples, squashed = self.sampler.draw(self._parameter_arrays(outputs), rng, greedy, noise)
        return np.hstack([choices, samples], dtype=np.float32), np.hstack([choices, squashed], dtype=np.float32)

    def _choose(
        self, outputs: np.ndarray, rng: np.random.Generator, epsilon: float, greedy: bool, masks: np.ndarray | None
    ) -> np.ndarray:
        """Sample the categorical choices by the Gumbel-max trick."""
        scores = outputs[:, : self.logit_count]
        if not greedy:
            scores = scores - np.log(-np.log(1 - rng.random(scores.shape)))  # as rng.gumbel, but vectorised
        if masks is not None:
            scores = scores - ~masks * LARGEST_FLOAT
        choices = np.empty((len(outputs), len(self.sizes)), np.float32)
        for group in self._groups:
            choices[:, slice(*group.action_columns)] = group.best(scores[:, slice(*group.logit_columns)])
        if epsilon:
            explores = rng.random((len(choices), 1)) < epsilon
            np.copyto(choices, self._uniform_choices(rng.random(choices.shape), masks), where=explores)
        return choices

    def _uniform_choices(self, fractions: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Turn numbers from [0, 1) into legal choices."""
        if masks is None:
            return np.floor(fractions * self._float_sizes)
        choices = np.empty(fractions.shape)
        for index, (begin, end) in enumerate(self.spans):
            legal_so_far = np.cumsum(masks[:, begin:end], axis=1)
            skipped = fractions[:, index] * legal_so_far[:, -1]
            choices[:, index] = (legal_so_far <= skipped[:, None]).sum(axis=1)
        return choices

    def held_noise(self, seed: int, outputs: np.ndarray, extras: list[np.ndarray]) -> np.ndarray:
        """Return the noise of a continuous distribution that has a `noise_interval`."""
        return self.continuous.held_noise(np.random.default_rng(seed), *self._parameter_arrays(outputs), *extras)

    def apply_masks(self, outputs: np.ndarray, masks: np.ndarray) -> None:
        """Do what `masked` does, in place and on NumPy."""
        logits = outputs[:, : self.logit_count]
        logits[...] = _lowered(logits, masks.astype(np.float32))

    def masked(self, F: Any, outputs: Tensor, masks: Tensor | None) -> Tensor:
        """Return the outputs with the illegal options' logits lowered. The methods below take such outputs."""
        if masks is None:
            return outputs
        logits = _lowered(_columns(F, outputs, (0, self.logit_count), self.width), masks)
        if not self.real_count:
            return logits
        return F.concat(logits, *self._parameters(F, outputs), dim=1)

    def log_prob(
        self, F: Any, outputs: Tensor, actions: Tensor, epsilon: Tensor | None = None, masks: Tensor | None = None
    ) -> Tensor:
        """Return (B,) log-probabilities. With `epsilon`, those of (1 - epsilon) softmax + epsilon / A.

        A is the number of legal joint choices.
        """
        action_width = len(self.sizes) + self.real_count
        terms = []
        if self.sizes:
            picked = []
            for group in self._groups:
                choices = _columns(F, actions, group.action_columns, action_width)
                picked.append(group.log_prob(F, self._logits(F, outputs, group), choices))
            log_prob = _total(picked)
            if epsilon is not None:
                log_prob = self._mix_with_uniform(F, log_prob, epsilon, masks)
            terms.append(log_prob)
        if self.real_count:
            samples = _columns(F, actions, (len(self.sizes), action_width), action_width)
            terms.append(_row_sums(F, self.continuous.log_prob(F, samples, *self._parameters(F, outputs))))
        return _total(terms)

    def _mix_with_uniform(self, F: Any, log_prob: Tensor, epsilon: Tensor, masks: Tensor | None) -> Tensor:
        log_count: Any
        if masks is None:
            log_count = sum(math.log(size) for size in self.sizes)
        else:
            log_counts = []
            for group in self._groups:
                log_counts.append(group.log_legal_count(F, _columns(F, masks, group.logit_columns, self.logit_count)))
            log_count = _total(log_counts)
        # Summed in log space, which is safe for tiny probabilities and for many joint choices.
        from_uniform = F.log(epsilon) - log_count
        odds = F.elemwise_add(log_prob, F.log1p(-epsilon) - from_uniform)
        return F.elemwise_add(from_uniform, F.Activation(odds, "softrelu"))

    def entropy(self, F: Any, outputs: Tensor) -> Tensor:
        """Return the (B,) entropies of the policy itself, whatever epsilon is."""
        terms = [group.entropy(F, self._logits(F, outputs, group)) for group in self._groups]
        if self.real_count:
            terms.append(_row_sums(F, self.continuous.entropy(F, *self._parameters(F, outputs))))
        return _total(terms)

    def kl(self, F: Any, old_outputs: Tensor, outputs: Tensor) -> Tensor:
        """Return the (B,) KL(old, new) of the policy itself, whatever epsilon is."""
        terms = []
        for group in self._groups:
            terms.append(group.kl(F, self._logits(F, old_outputs, group), self._logits(F, outputs, group)))
        if self.real_count:
            kl = self.continuous.kl(F, self._parameters(F, old_outputs), self._parameters(F, outputs))
            terms.append(_row_sums(F, kl))
        return _total(terms)

    def split_network_outputs(self, F: Any, outputs: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return the logits if there are any, and what the continuous distribution makes its parameters from."""
        logits = []
        if self.sizes:
            logits.append(_columns(F, outputs, (0, self.logit_count), self.network_outputs))
        spans = self._continuous_spans(self.continuous.outputs_per_action)
        return logits, [_columns(F, outputs, span, self.network_outputs) for span in spans]

    def _continuous_spans(self, count: int) -> list[Span]:
        return list(itertools.pairwise(self.logit_count + self.real_count * index for index in range(count + 1)))

    def _logits(self, F: Any, outputs: Tensor, group: Categoricals) -> Tensor:
        return _columns(F, outputs, group.logit_columns, self.width)

    def _parameters(self, F: Any, outputs: Tensor) -> list[Tensor]:
        return [_columns(F, outputs, span, self.width) for span in self.parameter_spans.values()]

    def _parameter_arrays(self, outputs: np.ndarray) -> list[np.ndarray]:
        return [outputs[:, begin:end] for begin, end in self.parameter_spans.values()]


def _lowered(logits: Tensor, masks: Tensor) -> Tensor:
    """Return ILLEGAL_LOGIT where the mask is 0. A `where` would branch on each number, and take ten times as long."""
    return logits * masks + (1 - masks) * ILLEGAL_LOGIT


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def _columns(F: Any, table: Tensor, span: Span, width: int) -> Tensor:
    """Return a span of a table's `width` columns. The last is open, so that a table which is too wide shows."""
    begin, end = span
    if end < width:
        return F.slice_axis(table, axis=1, begin=begin, end=end)
    if begin > 0:
        return F.slice_axis(table, axis=1, begin=begin, end=None)
    return table


def _row_sums(F: Any, table: Tensor) -> Tensor:
    """Sum a (B,) or (B, size) table to (B,)."""
    return F.sum(table.reshape((0, -1)), axis=1)


class Sampler:
    """Draws from a continuous distribution. A policy file holds the methods that it calls as a graph."""

    def __init__(self, distribution: Distribution, eager: bool = False) -> None:
        self.distribution = distribution
        self._eager = eager
        # Not inherited, since a subclass may use operators that NumPy lacks.
        self._runs_on_numpy = vars(type(distribution)).get("_runs_on_numpy", False)
        self._first_trace: str | None = None

    @classmethod
    def from_state(cls, state: Mapping[str, Any], size: int) -> "Sampler":
        """Return a sampler that runs a saved graph, and needs none of the distribution's code."""
        self = cls(Distribution(size))
        self.distribution.parameter_names = tuple(state["parameter_names"])
        self.model = Model.of_graph(state["graph"], {}, mx.cpu())
        return self

    def state(self) -> dict[str, Any] | None:
        """Return the graph to save. None where the config is enough to build it again, or its code is needed."""
        if self._runs_on_numpy:
            return None
        graph = self.model.graph()
        if graph is None:
            return None
        return {"parameter_names": list(self.distribution.parameter_names), "graph": graph}

    @cached_property
    def model(self) -> Model:
        """From the parameters and the noise to the `SAMPLED` and the `DETERMINISTIC` outputs."""
        size = self.distribution.size
        shapes: Shapes = dict.fromkeys(self.distribution.parameter_names, (size,))
        shapes[NOISE] = (size * self.distribution.noise_per_action,)
        return Model.of_block(Function(self._compute), shapes, mx.cpu(), self._eager)

    @cached_property
    def _runtime(self) -> Runtime:
        return open_runtime(self.model, self._eager)

    def _compute(self, F: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        distribution = self.distribution
        parameters = [inputs[name] for name in distribution.parameter_names]
        drawn = distribution.sample(F, inputs[NOISE], *parameters)
        best = distribution.deterministic(F, *parameters)
        results = (drawn, distribution.squash(F, drawn), best, distribution.squash(F, best))
        return dict(zip(SAMPLED + DETERMINISTIC, results, strict=True))

    def draw(
        self, parameters: list[np.ndarray], rng: np.random.Generator, greedy: bool, noise: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return samples and their actions. `noise` takes the place of fresh standard normal numbers."""
        distribution = self.distribution
        shape = parameters[0].shape
        if self._runs_on_numpy:
            if noise is None and not greedy:
                noise = rng.standard_normal(shape, np.float32)
            if noise is None:
                samples = distribution.deterministic(np, *parameters)
            else:
                samples = distribution.sample(np, noise, *parameters)
            return samples, distribution.squash(np, samples)

        names = SAMPLED
        noise_shape = (shape[0], *self.model.input_shapes[NOISE])
        if noise is None and greedy:
            names = DETERMINISTIC
            noise = np.zeros(noise_shape, np.float32)
        elif noise is None:
            noise = rng.standard_normal(noise_shape, np.float32)
        inputs = dict(zip(distribution.parameter_names, parameters, strict=True))
        inputs[NOISE] = noise
        samples, actions = self._runtime.outputs(inputs, names).values()
        if samples.shape != shape or actions.shape != shape:
            raise InputError(
                f"The distribution must give {shape} samples and actions, not {samples.shape} and {actions.shape}."
            )
        if not np.isfinite(samples + actions).all():
            raise RunError("The distribution gave a NaN or infinite action.")
        return samples, actions

    def still_traces_alike(self) -> bool:
        """Return whether the distribution's methods give the graph that they gave at the first call of this."""
        if self._first_trace is None:
            self._first_trace = self._trace()
        return self._trace() == self._first_trace

    def _trace(self) -> str:
        """Return the operators and numbers of each of the distribution's methods, as text."""
        distribution = self.distribution
        inputs = {name: mx.sym.var(name) for name in (*distribution.parameter_names, NOISE)}
        new = [inputs[name] for name in distribution.parameter_names]
        old = [mx.sym.var(f"old:{name}") for name in distribution.parameter_names]
        methods = (
            lambda: mx.sym.Group(list(self._compute(mx.sym, inputs).values())),
            lambda: distribution.log_prob(mx.sym, mx.sym.var("samples:"), *new),
            lambda: distribution.entropy(mx.sym, *new),
            lambda: distribution.kl(mx.sym, old, new),
        )
        traces = []
        for method in methods:
            # A method that cannot be traced is in no graph. It runs eagerly or never, or fails where it is used.
            with without_prints_and_breakpoints(), suppress(Exception):
                traces.append(Graph(method()).to_json())
        return "".join(traces)
