"""Trying a network and a loss on a few samples before they are trained, and the compiled gradient against Gluon's."""

from typing import Any

import numpy as np

from ppo_mx.algorithm.action_distribution import ActionDistribution
from ppo_mx.algorithm.loss import ValueHead
from ppo_mx.arrays import MASKS, STATES, Arrays, Shapes, is_observation, take
from ppo_mx.errors import InputError
from ppo_mx.runtime import Compiled, Eager, Forward, Loss, Runtime
from ppo_mx.runtime.blocks import watching_parameters
from ppo_mx.runtime.eager import Tensors
from ppo_mx.runtime.engine import FlatArrays, mx, reason
from ppo_mx.runtime.graph import Graph
from ppo_mx.runtime.model import Model

SAMPLES = 7
SUBSET = np.array([5, 1, 2])
REPEATED_ROWS = 2
NOT_ZERO = 0.3
RESULTS_IN_ORDER = "Return `logits, values` in that order, with no softmax. For continuous actions, `means, values`."
GRADIENT_TOLERANCE = 0.02
GRADIENT_TRIES = 2  # Rounding may put a unit on either side of a kink, which other weights do not repeat.


def traced_shapes(model: Model) -> Shapes:
    """Return the shapes of a traced model's outputs for `SAMPLES` rows."""
    graph = Graph(model.symbol)
    try:
        shapes = graph.shapes(model.shapes(SAMPLES))
    except mx.MXNetError as error:
        raise InputError(f"The network cannot take a batch of {SAMPLES}: {reason(error)}") from None
    return {name: shapes[edge] for name, edge in zip(model.output_names, graph.outputs, strict=True)}


def check_output_shapes(shapes: Shapes, distribution: ActionDistribution, head: ValueHead) -> None:
    """Refuse a network whose outputs for `SAMPLES` rows have the wrong shapes."""
    head.check_shapes({name: shape[1:] for name, shape in shapes.items()})
    if shapes["outputs"] != (SAMPLES, distribution.width) or shapes["values"] != (SAMPLES,):
        added_by_distribution = distribution.width - distribution.network_outputs
        given = (*shapes["outputs"][:-1], shapes["outputs"][-1] - added_by_distribution)
        raise InputError(
            f"The network must return outputs of shape (B, {distribution.network_outputs}) and values of shape (B,) "
            f"or (B, 1). For B = {SAMPLES} it returned {given} and {shapes['values'][0]} values. {RESULTS_IN_ORDER}"
        )
    for name, shape in shapes.items():
        if shape[0] != SAMPLES:
            raise InputError(f"The network's extra output {name} must have a row for each sample, but is {shape}.")


def check_outputs(model: Model, runtime: Runtime, inputs: Arrays, distribution: ActionDistribution) -> None:
    """Refuse a network unless it gives logits, and the same ones for a sample each time and in any batch."""
    names = ["outputs", "values"]
    with model.perturbed(0):
        first = runtime.outputs(inputs, names)
        again = runtime.outputs(inputs, names)
        subset = runtime.outputs(take(inputs, SUBSET), names)
    if not all(np.array_equal(first[name], again[name], equal_nan=True) for name in names):
        raise InputError(
            "The network gives different outputs at each call, as with Dropout or noise. That breaks PPO's ratio."
        )
    if not all(agree(first[name][SUBSET], subset[name]) for name in names):
        raise InputError("The network's outputs for a sample depend on the rest of its batch. That breaks PPO's ratio.")

    if (first["values"] == 1).all():
        raise InputError(f"The network's values are all 1, like a softmax of one number. {RESULTS_IN_ORDER}")
    logits = first["outputs"][:, : distribution.logit_count]
    if logits.shape[1] > 1 and logits.min() >= 0:
        sums = logits.sum(axis=1)
        if np.allclose(sums, 1) or np.allclose(sums, len(distribution.sizes)):
            raise InputError(
                "The network's outputs sum to 1, like probabilities. It must return logits, so remove the softmax."
            )


def check_terms(model: Model, loss: Loss, arrays: Arrays, rows: np.ndarray) -> bool:
    """Refuse a loss unless each term is one number for each sample, from that sample alone.

    Return whether the loss is random.
    """
    batch = _trial_batch(arrays, rows)
    eager = Eager(model)

    def terms_of(picked: np.ndarray) -> Arrays:
        terms = eager.terms(loss, take(batch, picked))
        for name, term in terms.items():
            if term.shape != (len(picked),):
                raise InputError(
                    f"The loss's term {name!r} must have the shape (B,), one number for each sample. "
                    f"For B = {len(picked)} it has {term.shape}. ppo_mx takes the mean itself."
                )
        return terms

    _refuse_untrained_layers(model, loss, batch)
    with model.perturbed(0):
        first = terms_of(np.arange(SAMPLES))
        again = terms_of(np.arange(SAMPLES))
        subset = terms_of(SUBSET)
        repeated = terms_of(np.arange(SAMPLES) % REPEATED_ROWS)
    random_terms = [name for name in first if not np.array_equal(first[name], again[name], equal_nan=True)]

    for name in reversed(first):  # "loss" is first, and another term is the likelier cause.
        if name in random_terms:
            continue
        # In a batch of the same size, even the rounding is the same.
        is_exact = np.allclose(first[name][:REPEATED_ROWS], repeated[name][:REPEATED_ROWS], 1e-6, 1e-9, equal_nan=True)
        if not is_exact or not agree(first[name][SUBSET], subset[name]):
            raise InputError(
                f"The loss's term {name!r} mixes the samples of a batch, as F.mean does. "
                "Minibatches run in micro-batches, so each sample's term must depend on that sample alone. "
                "A rollout_hook can compute statistics and add them as fields."
            )
    return "loss" in random_terms


def _refuse_untrained_layers(model: Model, loss: Loss, batch: Arrays) -> None:
    """Refuse a loss that calls a layer which is neither one of the model's nor frozen."""
    allowed = set(model.parameters.values())

    def check(parameter: Any) -> None:
        if parameter not in allowed and parameter.grad_req != "null":
            raise InputError(
                f"The loss reads {parameter.name}, which the network in training does not use, so it would never be "
                "trained. Make its layer an output with ActorCritic.add_head, or use learner.block in an update."
            )

    def watched_loss(F: Any, forward: Forward, tensors: Tensors) -> Tensors:
        def forward_with_all_layers(inputs: Tensors) -> Tensors:
            dropped = set(model.block.collect_params().values()) - allowed  # A block may drop a layer's result.
            allowed.update(dropped)
            outputs = forward(inputs)
            allowed.difference_update(dropped)
            return outputs

        with watching_parameters(check):
            return loss(F, forward_with_all_layers, tensors)

    Eager(model).terms(watched_loss, batch)


def check_gradients(model: Model, loss: Loss, arrays: Arrays, rows: np.ndarray, eager: bool, is_random: bool) -> None:
    """Refuse a loss with an operator that sends its own gradient, or whose compiled gradient is not Gluon's."""
    batch = _trial_batch(arrays, rows)
    for attempt in range(GRADIENT_TRIES):
        with model.perturbed(attempt):
            _, of_zero_loss = _gradient(model, Eager(model), loss, batch, weight=0)
            if any(np.nan_to_num(array).any() for array in of_zero_loss.values()):
                raise InputError(
                    "An operator in the loss or the network produces its own gradient and ignores the incoming one, as "
                    "F.make_loss and F.SoftmaxOutput do. Remove it: ppo_mx differentiates the term named loss."
                )
            if eager:
                return
            wrong = _wrongly_compiled(model, loss, batch, is_random)
        if not wrong:
            return
    raise InputError(
        f"On the fast path the gradient of {', '.join(wrong)} differs from Gluon's own, so it cannot be used for "
        "training. Write that layer or term with other operators, or train with --eager."
    )


def _wrongly_compiled(model: Model, loss: Loss, batch: Arrays, is_random: bool) -> list[str]:
    """Return the names of the weights whose compiled gradient differs from Gluon's."""
    expected_loss, expected = _gradient(model, Eager(model), loss, batch, weight=1)
    found_loss, found = _gradient(model, Compiled(model), loss, batch, weight=1)
    if is_random and not np.isclose(expected_loss, found_loss, 1e-4):
        return []  # The two drew their numbers in different orders.
    norms = {name: np.linalg.norm(array) for name, array in expected.items()}
    floor = 1e-5 * max(norms.values(), default=0) + 1e-8
    wrong = []
    for name, norm in norms.items():
        is_close = np.linalg.norm(found[name] - expected[name]) <= GRADIENT_TOLERANCE * norm + floor
        if np.isfinite(norm) and not is_close:
            wrong.append(name)
    return wrong


def _gradient(model: Model, runtime: Runtime, loss: Loss, batch: Arrays, weight: float) -> tuple[float, Arrays]:
    """Return the batch's summed loss times `weight`, and its gradient."""
    sequence_length = None
    if STATES in model.input_shapes:
        sequence_length = SAMPLES
    gradients = FlatArrays(model.trained.shapes, model.context)
    mx.random.seed(0)
    compute = runtime.gradient(loss, gradients, sequence_length, gradients.shapes)
    terms = compute(batch, np.arange(SAMPLES), weight)
    return terms["loss"], {name: part.host for name, part in gradients.parts.items()}


def _trial_batch(arrays: Arrays, rows: np.ndarray) -> Arrays:
    """Return `SAMPLES` of the rows, which lie sequence by sequence, with numbers that hide no term.

    A factor that is 0 for now, as a scheduled weight may be, would hide its term. So would an epsilon of 1.
    """
    batch = take(arrays, np.resize(rows[:SAMPLES], SAMPLES))
    for name, array in batch.items():
        is_factor = array.dtype.kind == "f" and not is_observation(name) and name not in ("actions", MASKS, STATES)
        if name == "epsilon" or (is_factor and not array.any()):
            batch[name] = np.full_like(array, NOT_ZERO)
    return batch


def agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two results differ only by rounding."""
    size = np.abs(first[np.isfinite(first)]).max(initial=0)
    return first.shape == second.shape and np.allclose(first, second, 1e-3, 1e-4 * size + 1e-6, equal_nan=True)
