"""Trying a loss on a few real samples before it is trained on, and its compiled gradient against Gluon's."""

from collections.abc import Sequence

import numpy as np

from ppo_mx.algorithm.loss_data import BoundLoss
from ppo_mx.arrays import MASKS, STATES, Arrays, is_observation, take
from ppo_mx.errors import InputError
from ppo_mx.runtime import Compiled, Eager
from ppo_mx.runtime.buffers import FlatArrays
from ppo_mx.runtime.engine import mx
from ppo_mx.runtime.interface import Runtime
from ppo_mx.runtime.model import Model

SAMPLES, KEPT, SOME = 7, 2, np.array([5, 1, 2])
NOT_ZERO = 0.3
TOLERANCE, TRIES = 0.02, 2  # Rounding may put a unit on either side of a kink, which other weights do not repeat.


def agree(first: np.ndarray, second: np.ndarray) -> bool:
    size = np.abs(first[np.isfinite(first)]).max(initial=0)
    return first.shape == second.shape and np.allclose(first, second, 1e-3, 1e-4 * size + 1e-6, equal_nan=True)


def _revealing(arrays: Arrays) -> Arrays:
    """A factor that is 0 for now, as a scheduled weight may be, would hide its term. So would an epsilon of 1."""
    hiding = [
        name
        for name, array in arrays.items()
        if array.dtype.kind == "f" and not (array.any() or is_observation(name) or name in ("actions", MASKS, STATES))
    ]
    return arrays | {name: np.full_like(arrays[name], NOT_ZERO) for name in [*hiding, "epsilon"]}


def check_loss(model: Model, loss: BoundLoss, arrays: Arrays, rows: np.ndarray, eager: bool) -> None:
    """`rows` lie sequence by sequence."""
    rows = np.resize(rows[:SAMPLES], SAMPLES)
    batch, length = _revealing(take(arrays, rows)), SAMPLES if STATES in model.input_shapes else None
    with model.perturbed(0):
        is_random = _check_terms(Eager(model), loss, batch)
    if not eager and loss.outline(arrays) != loss.outline(arrays):
        raise InputError(
            "The loss computes something else at each call, as with np.random, and the fast path calls it only once "
            "for many minibatches. Draw with F.random, or put the numbers into the samples."
        )
    for attempt in range(TRIES):
        with model.perturbed(attempt):
            wrong = _wrong_gradients(model, loss, batch, length, eager, is_random)
        if not wrong:
            return
    raise InputError(
        f"On the fast path the gradient of {', '.join(wrong)} differs from Gluon's own, so nothing is trained on it. "
        "Write that layer or term with other operators, or train with --eager."
    )


def _check_terms(eager: Eager, loss: BoundLoss, batch: Arrays) -> bool:
    """Return whether the loss is random."""

    def terms_of(rows: np.ndarray) -> Arrays:
        terms = eager.terms(loss, take(batch, rows))
        for name in (name for name, term in terms.items() if term.shape != (len(rows),)):
            raise InputError(
                f"The loss's term {name!r} must have the shape (B,), one number for each sample. "
                f"For B = {len(rows)} it has {terms[name].shape}. ppo_mx takes the mean itself."
            )
        return terms

    selections = np.arange(SAMPLES), np.arange(SAMPLES), SOME, np.arange(SAMPLES) % KEPT
    first, again, some, repeated = map(terms_of, selections)
    random = [name for name in first if not np.array_equal(first[name], again[name], equal_nan=True)]

    def is_own(name: str) -> bool:  # In a batch of the same size even the rounding is the same.
        is_exact = np.allclose(first[name][:KEPT], repeated[name][:KEPT], 1e-6, 1e-9, equal_nan=True)
        return is_exact and agree(first[name][SOME], some[name])

    for name in (name for name in reversed(first) if name not in random and not is_own(name)):
        raise InputError(
            f"The loss's term {name!r} mixes the samples of a batch, as F.mean does. Minibatches run in pieces, "
            "so each sample's term must be its own. A rollout_hook can compute statistics and add them as fields."
        )
    return "loss" in random


def _wrong_gradients(
    model: Model, loss: BoundLoss, batch: Arrays, length: int | None, eager: bool, is_random: bool
) -> Sequence[str]:
    def gradient(runtime: Runtime, weight: float) -> tuple[float, Arrays]:
        gradients = FlatArrays(model.trained.shapes, model.context)
        mx.random.seed(0)
        terms = runtime.gradient(loss, gradients, length, gradients.shapes)(batch, np.arange(SAMPLES), weight)
        return terms["loss"], {name: part.host for name, part in gradients.parts.items()}

    if any(np.nan_to_num(part).any() for part in gradient(Eager(model), 0)[1].values()):
        raise InputError(
            "An operator in the loss or the network sends a gradient of its own, whatever follows it, as "
            "F.make_loss and F.SoftmaxOutput do. Leave it out: ppo_mx differentiates the term named loss."
        )
    if eager:
        return []
    (value, expected), (found_value, found) = gradient(Eager(model), 1), gradient(Compiled(model), 1)
    if is_random and not np.isclose(value, found_value, 1e-4):
        return []  # The two drew their numbers in different orders.
    norms = {name: np.linalg.norm(array) for name, array in expected.items()}
    floor = 1e-5 * max(norms.values(), default=0) + 1e-8
    return [
        name
        for name, norm in norms.items()
        if np.isfinite(norm) and not np.linalg.norm(found[name] - expected[name]) <= TOLERANCE * norm + floor
    ]
