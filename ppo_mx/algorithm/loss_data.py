"""Between a loss function and the runtime: what the function is given, and when it is compiled."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ppo_mx.algorithm.agent import Agent
from ppo_mx.algorithm.architecture import is_tensor
from ppo_mx.algorithm.checks import check_gradients, check_terms
from ppo_mx.algorithm.loss import approximate_kl, log_ratio, ppo_loss
from ppo_mx.algorithm.metrics import check_metric_name
from ppo_mx.algorithm.minibatches import sequence_length
from ppo_mx.algorithm.samples import COMPUTED, check_rows
from ppo_mx.arrays import (
    CLOCK,
    ENV_INDICES,
    GLOBAL_STATE,
    MASKS,
    OBSERVATIONS,
    SEQUENCE_POSITIONS,
    SEQUENCE_STARTS,
    STATES,
    Arrays,
    Fields,
    LossData,
    Tensor,
    is_observation,
    take,
    ungrouped,
    whole_name,
    zero_scalars,
)
from ppo_mx.config import Config, references
from ppo_mx.config.schedules import highest
from ppo_mx.errors import InputError
from ppo_mx.runtime import Forward, Gradient, Runtime, open_runtime
from ppo_mx.runtime.engine import mx
from ppo_mx.runtime.graph import draws_random_numbers
from ppo_mx.runtime.memory import SEQUENCE_PLACES, SEQUENCE_ROWS
from ppo_mx.runtime.model import Function, Model, without_prints_and_breakpoints
from ppo_mx.runtime.optimizers import ShardedOptimizer

KEPT_GRADIENTS = 4  # Each holds an executor's memory.
KL_ROWS = 32
KL_ROW_STRIDE = 1_000_003  # A prime, so the rows spread over all times and envs.
HIDDEN = (SEQUENCE_STARTS, SEQUENCE_POSITIONS, SEQUENCE_ROWS, SEQUENCE_PLACES)
INPUTS = (OBSERVATIONS, MASKS, STATES, GLOBAL_STATE)
COLLECTED = ("actions", "old_outputs", "old_values", "old_log_probs", "rewards", "advantages", "value_targets")
OUR_FIELDS = INPUTS + COLLECTED + COMPUTED + HIDDEN + (ENV_INDICES, CLOCK)


class LossCompiler:
    """Makes gradient functions. A loss is checked once, traced at each call, and compiled again if it has changed."""

    def __init__(self, agent: Agent, runtime: Runtime) -> None:
        self._agent = agent
        self._runtime = runtime
        self._checked: set[Any] = set()
        self._gradients: dict[Any, Gradient] = {}
        """In the order of their last use."""

    def compile(
        self, function: Callable[..., Any], arrays: Arrays, rows: np.ndarray, optimizer: ShardedOptimizer
    ) -> tuple[Gradient, bool]:
        """Return a function that writes the gradient for `optimizer`, and whether the loss draws random numbers."""
        layout = tuple((name, array.shape[1:], array.dtype) for name, array in arrays.items())
        if (self.identify(function), layout) not in self._checked and len(rows):
            self._check(function, arrays, rows)
            self._checked.add((self.identify(function), layout))

        loss = BoundLoss(self._agent, function, has_epsilon=bool(arrays["epsilon"].any()))
        if self._agent.config.eager:
            return self._new_gradient(loss, optimizer), True
        trace = ""
        if function is not ppo_loss:  # Ours reads only the config and the data.
            trace = loss.trace(arrays)

        key = (trace, layout, optimizer, zero_scalars(arrays), loss.has_epsilon)
        gradient = self._gradients.pop(key, None)
        if gradient is None:
            gradient = self._new_gradient(loss, optimizer)
        self._gradients[key] = gradient
        if len(self._gradients) > KEPT_GRADIENTS:
            del self._gradients[next(iter(self._gradients))]
        return gradient, draws_random_numbers(trace)

    @staticmethod
    def identify(function: Any) -> Any:
        """Return what the closures and partials of one function have in common."""
        function = getattr(function, "func", function)
        return getattr(function, "__code__", type(function))

    def _new_gradient(self, loss: "BoundLoss", optimizer: ShardedOptimizer) -> Gradient:
        length = None
        if self._agent.has_memory:
            length = sequence_length(self._agent.config)
        return self._runtime.gradient(loss, optimizer.gradients, length, optimizer.names)

    def _check(self, function: Callable[..., Any], arrays: Arrays, rows: np.ndarray) -> None:
        config = self._agent.config
        loss = BoundLoss(self._agent, function, has_epsilon=highest(config.epsilon) > 0)
        is_random = check_terms(self._agent.model, loss, arrays, rows)
        if config.eager:
            _check_trace_if_possible(loss, arrays)
        elif loss.trace(arrays) != loss.trace(arrays):
            raise InputError(
                "The loss builds a different computation at each call, as with np.random, and the fast path calls it "
                "only once for many minibatches. Draw with F.random, or put the numbers into the samples."
            )
        check_gradients(self._agent.model, loss, arrays, rows, config.eager, is_random)


def _check_trace_if_possible(loss: "BoundLoss", arrays: Arrays) -> None:
    """Make the refusals that need a trace. An eager loss may have none, since it may read shapes and numbers."""
    try:
        with without_prints_and_breakpoints():
            loss.trace(arrays)
    except InputError:
        raise
    except Exception:
        return


class BoundLoss:
    """A loss function as the runtime calls it: it runs the network, makes the `data`, and checks the terms."""

    def __init__(self, agent: Agent, function: Callable[..., Any], has_epsilon: bool) -> None:
        self._agent = agent
        self._function = function
        self.has_epsilon = has_epsilon

    def __call__(self, F: Any, forward: Forward, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        agent = self._agent
        samples = {name: tensor for name, tensor in batch.items() if name not in HIDDEN}
        for name, tensor in batch.items():  # A loss sees observations as the block gets them.
            if input_gain(agent, name) != 1:
                samples[name] = partial(tensor.__mul__, input_gain(agent, name))

        def network(observations: Tensor) -> LossData:
            parts = observation_parts(agent, observations)
            refuse_raw_observations(agent, observations, batch)
            inputs = parts | {name: parts[name] / gain for name, gain in agent.input_gains.items()}
            return loss_data(F, agent, forward({**batch, **inputs}), samples | parts, self.has_epsilon)

        data = loss_data(F, agent, forward(batch), samples, self.has_epsilon)
        return call_loss(F, self._function, agent.config, data, network)

    def trace(self, sample_names: Iterable[str]) -> str:
        """Return the function's own operators and numbers as text, which changes with any Python value it reads."""
        variables = {name: mx.sym.var(name) for name in sample_names}
        names = [*variables, *COMPUTED, *self._agent.model.output_names]
        passed: list[Tensor] = []

        def network(observations: Tensor) -> LossData:
            passed.extend(observation_parts(self._agent, observations).values())
            refuse_raw_observations(self._agent, observations, variables)
            return LossData({name: partial(mx.sym.var, f"{len(passed)}:{name}") for name in names})

        data = LossData({name: mx.sym.var(name) for name in names})
        with mx.name.NameManager():  # It numbers the operators from 0.
            terms = call_loss(mx.sym, self._function, self._agent.config, data, network)
        return f"{list(terms)} {mx.sym.Group([*terms.values(), *passed]).tojson()}"


def input_gain(agent: Agent, name: str) -> float:
    """Return the factor from a normalised field of the samples to what the block gets. It is 1 but for some images."""
    if not is_observation(name):
        return 1
    return agent.input_gains.get(OBSERVATIONS + name.removeprefix(whole_name(name)), 1)


def observation_parts(agent: Agent, observations: Any) -> dict[str, Tensor]:
    """Check the observations that a user has passed to the network, and return them as flat inputs."""
    parts = ungrouped({OBSERVATIONS: observations})
    are_tensors = all(is_tensor(part) for part in parts.values())
    if parts.keys() != agent.spaces.observations.shapes.keys() or not are_tensors:
        raise InputError("network takes tensors like data.observations, or a dict with each of its parts.")
    return parts


def refuse_raw_observations(agent: Agent, observations: Any, samples: Mapping[str, Any]) -> None:
    """Refuse an input of the network that comes only from fields of the samples which were never normalised."""
    for name, part in ungrouped({OBSERVATIONS: observations}).items():
        if name not in agent.normalizers:
            continue
        if isinstance(part, mx.sym.Symbol):
            sources = part.list_arguments()
        else:
            sources = [field for field, tensor in samples.items() if tensor is part]
        if sources and all(source in samples and not is_observation(source) for source in sources):
            raise InputError(
                f"The network was given {sources[0]}, which is not normalised as observations are. "
                "Give that field a name which ends in _observations."
            )


def loss_data(
    F: Any, agent: Agent, results: Mapping[str, Tensor], samples: dict[str, Tensor], has_epsilon: bool
) -> LossData:
    """Join the samples and the network's results. What needs actions or old outputs is computed only if read."""
    extras = {name: result for name, result in results.items() if name not in ("outputs", "values", STATES)}
    for name in extras:
        if name in samples or name in OUR_FIELDS:
            raise InputError(
                f"The network's extra output {name!r} has the same name as another field of the loss's data. Rename it."
            )
    distribution = agent.distribution
    fields = Fields(samples)
    masks = fields.get(MASKS)
    outputs = distribution.masked(F, results["outputs"], masks)

    def kl() -> Tensor:
        return distribution.kl(F, distribution.masked(F, fields["old_outputs"], masks), outputs)

    computed = {
        "outputs": outputs,
        "values": results["values"],
        "log_probs": partial(_log_probs, F, agent, outputs, fields, has_epsilon),
        "entropy": partial(distribution.entropy, F, outputs),
        "kl": partial(kl),
    }
    return LossData(samples | computed | extras)


def call_loss(
    F: Any, function: Callable[..., Any], config: Config, data: LossData, network: Callable[[Tensor], LossData]
) -> dict[str, Tensor]:
    """Call a loss function, and return its checked terms with "loss" first."""
    offered = {"config": config, "network": network}
    if references.parameter_names(function)[2:3] == ["network"]:
        terms = references.call_by_name(function, offered, F, data)
    else:
        terms = references.call_by_name(function, offered, F, data, config)
    if not isinstance(terms, Mapping) or "loss" not in terms:
        raise InputError('A loss function must return a dict of terms, one of them named "loss".')
    for name, term in terms.items():
        check_metric_name(name, config, "A term of the loss")
        if not is_tensor(term):
            raise InputError(f"The loss's term {name!r} must be an array of shape (B,), not {repr(term)[:80]}.")

    terms = {"loss": terms["loss"], **terms}
    has_ratio = "actions" in data and "old_log_probs" in data
    if config.target_kl is not None and has_ratio and "approx_kl" not in terms:
        terms["approx_kl"] = approximate_kl(F, log_ratio(F, data.log_probs, data.old_log_probs))
    return terms


class OldLogProbs:
    """Computes a batch's `old_log_probs` with the loss's own operators, so that the ratio begins at exactly 1."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._runtimes: dict[Any, Runtime] = {}

    def __call__(self, batch: Mapping[str, Any], epsilon: float) -> np.ndarray:
        inputs = {name: batch[name] for name in ("old_outputs", "actions", MASKS) if name in batch}
        inputs["epsilon"] = np.full(len(batch["actions"]), epsilon, np.float32)
        has_epsilon = epsilon > 0

        def compute(F: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {"log_probs": _log_probs(F, self._agent, tensors["old_outputs"], tensors, has_epsilon)}

        key = (has_epsilon, MASKS in inputs)
        if key not in self._runtimes:
            self._runtimes[key] = _open_formula(compute, inputs, self._agent.config.eager)
        return self._runtimes[key].outputs(inputs, ["log_probs"])["log_probs"]

    def of_actions(self, outputs: np.ndarray, actions: Any, masks: Any, epsilon: float) -> np.ndarray:
        """Return the log-probabilities of a user's actions, given unmasked outputs with any leading axes."""
        agent = self._agent
        leading = outputs.shape[:-1]
        count = math.prod(leading)
        arrays = {"old_outputs": outputs.reshape(count, -1).copy(), "actions": np.reshape(actions, (count, -1))}
        if agent.config.action_masks:
            if masks is None:
                raise InputError("With action_masks, predict needs the action_masks to give log_probs.")
            arrays[MASKS] = np.reshape(masks, (count, -1)).astype(bool)
        check_rows(agent, arrays, count)
        if MASKS in arrays:
            agent.distribution.apply_masks(arrays["old_outputs"], arrays[MASKS])
        return self(arrays, epsilon).reshape(leading)


class PolicyKl:
    """Measures how far an update has moved the policy itself. Under a large epsilon, `approx_kl` cannot show that."""

    def __init__(self, agent: Agent, runtime: Runtime) -> None:
        self._agent = agent
        self._runtime = runtime
        self._formula: Runtime | None = None

    def __call__(self, inputs: Arrays, old_outputs: np.ndarray) -> float:
        """Return the mean KL(old, new) on some of the rows."""
        rows = np.arange(KL_ROWS) * KL_ROW_STRIDE % len(old_outputs)
        inputs = take(inputs, rows)
        outputs = self._runtime.outputs(self._agent.normalize(inputs), ["outputs"])["outputs"]
        if MASKS in inputs:
            self._agent.distribution.apply_masks(outputs, inputs[MASKS])
        pair = {"old": old_outputs[rows], "new": outputs}
        if self._formula is None:
            self._formula = _open_formula(self._compute, pair, self._agent.config.eager)
        return float(self._formula.outputs(pair, ["kl"])["kl"].mean())

    def _compute(self, F: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"kl": self._agent.distribution.kl(F, tensors["old"], tensors["new"])}


def _open_formula(compute: Callable[..., dict[str, Tensor]], inputs: Arrays, eager: bool) -> Runtime:
    """Return a runtime for a function of `F` and of tensors like these inputs."""
    shapes = {name: array.shape[1:] for name, array in inputs.items()}
    return open_runtime(Model.of_block(Function(compute), shapes, mx.cpu(), eager), eager)


def _log_probs(F: Any, agent: Agent, outputs: Tensor, samples: Any, has_epsilon: bool) -> Tensor:
    """Return the log-probabilities of the samples' actions, as the ratio takes them, old and new alike."""
    epsilon = None
    if has_epsilon and agent.config.epsilon_rule == "mixture":
        epsilon = samples["epsilon"]
    return agent.distribution.log_prob(F, outputs, samples["actions"], epsilon, samples.get(MASKS))
