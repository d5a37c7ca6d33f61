"""The agent: a model and the statistics around it. This is all that a saved policy holds."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ppo_mx import seeds
from ppo_mx.algorithm import architecture, checks, value_bins
from ppo_mx.algorithm.action_distribution import ActionDistribution, Sampler
from ppo_mx.algorithm.loss import value_head
from ppo_mx.algorithm.normalization import (
    FittedBaseline,
    ImageNormalizer,
    ObservationNormalizer,
    RewardScaler,
)
from ppo_mx.arrays import GLOBAL_STATE, MASKS, OBSERVATIONS, STATES, Arrays, Prediction, all_finite, row_count, take
from ppo_mx.config import Config
from ppo_mx.config.setting_types import DISTRIBUTIONS
from ppo_mx.distributions import make_distribution
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError, RunError
from ppo_mx.parallel.ranks import Ranks
from ppo_mx.runtime import Runtime, open_runtime
from ppo_mx.runtime.engine import context, mx
from ppo_mx.runtime.graph import draws_random_numbers
from ppo_mx.runtime.model import Model

DISTINCT_EXAMPLES = 16


class Agent:
    """Chooses actions and estimates values. It takes inputs not yet normalised, with any masks and states."""

    def __init__(
        self,
        config: Config,
        spaces: Spaces,
        saved: Mapping[str, Any] | None = None,
        local_rank: int = 0,
        pads_images: bool = True,
    ) -> None:
        """What the `saved` policy holds as a graph needs no code. The rest is built from the config.

        An agent that is to take a policy file's weights needs that file's `pads_images`.
        """
        self.pads_images = pads_images
        self.config = config
        self.spaces = spaces
        if saved is None:
            images = architecture.normalized_images(config, spaces.observations)
            mx.random.seed(seeds.integer_seed(config.seed, seeds.Stream.WEIGHTS, 1))  # A factory may draw weights.
        else:
            images = [name for name in spaces.observations.images if _moments_name(name) in saved]
        self.input_gains = architecture.block_input_gains(images, spaces.observations)
        self.distribution = ActionDistribution(spaces.actions.sizes, self._make_sampler(saved))
        if saved is None:
            block = architecture.PolicyBlock(config, spaces, self.distribution, pads_images)
            self.model = Model.of_block(block, spaces.input_shapes, context(config.device, local_rank), config.eager)
        else:
            self.model = Model.of_graph(saved["graph"], saved["weights"], mx.cpu())
        self.runtime = open_runtime(self.model, eager=config.eager)
        """In float32, whatever the precision of training."""

        self.has_memory = STATES in self.model.input_shapes
        self.normalizers = self._make_normalizers(images)
        self.reward_scaler: RewardScaler | None = None
        if config.scale_rewards:
            self.reward_scaler = RewardScaler(value_bins.largest_value(config.value_bins))
        self.baseline: FittedBaseline | None = None
        if config.baseline == "fitted":
            size = sum(shape[0] for shape in spaces.observations.shapes.values())
            self.baseline = FittedBaseline(size, config.baseline_ridge)

        self._acting_outputs = ["outputs"]
        # If the value needs more layers, one large batch after the rollout is cheaper than a small one in each step.
        if self.baseline is None and self.model.layers_only_for("values") == 1:
            self._acting_outputs.append("values")
        if self.has_memory:
            self._acting_outputs.append(STATES)

    @classmethod
    def of_policy(cls, config: Config, spaces: Spaces, policy: Mapping[str, Any]) -> "Agent":
        """Return the agent that a policy file's content describes. It is built from any graphs that are there."""
        graphs = policy if holds_graphs(policy, config) else None
        agent = cls(config, spaces, graphs, pads_images=policy["pads_images"])
        agent.restore(policy)
        return agent

    def copy(self, with_blocks: bool = False) -> "Agent":
        """Return an agent that acts as this one does now. `with_blocks` builds it from code, and not from its graph."""
        policy = self.state() | self.graphs()
        if with_blocks:
            policy["graph"] = None
        return self.of_policy(self.config, self.spaces, policy)

    def _make_sampler(self, saved: Mapping[str, Any] | None) -> Sampler | None:
        size = self.spaces.actions.real_count
        if not size:
            return None
        if saved and saved["sampler"]:
            return Sampler.from_state(saved["sampler"], size)
        return Sampler(make_distribution(self.config, size), self.config.eager)

    def _make_normalizers(self, images: list[str]) -> dict[str, ObservationNormalizer]:
        codec = self.spaces.observations
        normalizers: dict[str, ObservationNormalizer] = {}
        for name, shape in self.spaces.input_shapes.items():
            if name in images:
                normalizers[name] = ImageNormalizer(shape, self.config.observation_clip)
            elif self.config.normalize_observations and name not in codec.images:
                normalizers[name] = ObservationNormalizer(shape, self.config.observation_clip)
        return normalizers

    @property
    def reward_scale(self) -> float:
        if self.reward_scaler is None:
            return 1.0
        return self.reward_scaler.scale

    @cached_property
    def may_draw_random_numbers(self) -> bool:
        """Whether the network or the distribution may use MXNet's generator."""
        if self.config.eager or self.config.distribution not in DISTRIBUTIONS:
            return True
        return draws_random_numbers(self.model.symbol.tojson())

    def act(
        self,
        inputs: Arrays,
        rng: np.random.Generator,
        epsilon: float = 0.0,
        greedy: bool = False,
        noise_seed: int | None = None,
        runtime: Runtime | None = None,
    ) -> Arrays:
        """Return the `actions`, the same `squashed` for the env, the `outputs`, any next `states` and cheap `values`.

        Calls that share a `noise_seed` share the noise of a distribution that has a `noise_interval`.
        """
        names = self._acting_outputs
        if noise_seed is not None:
            names = [*names, *self.distribution.continuous.extra_names]
        result = (runtime or self.runtime).outputs(self.normalize(inputs), names)
        outputs = result["outputs"]
        if not all_finite(outputs):
            raise RunError("The network gave a NaN or infinite output.")
        masks = inputs.get(MASKS)
        if masks is not None:
            self.distribution.apply_masks(outputs, masks)
        noise = None
        if noise_seed is not None:
            extras = [result.pop(name) for name in self.distribution.continuous.extra_names]
            noise = self.distribution.held_noise(noise_seed, outputs, extras)
        result["actions"], result["squashed"] = self.distribution.sample(outputs, rng, epsilon, greedy, masks, noise)
        return result

    def values(self, inputs: Arrays, times: np.ndarray, runtime: Runtime | None = None) -> np.ndarray:
        """Return values in the learner's units. Only the fitted baseline reads `times`, the steps into each episode."""
        if self.baseline:
            return self.baseline.predict(self._baseline_inputs(inputs), times)
        return (runtime or self.runtime).outputs(self.normalize(inputs), ["values"])["values"]

    def predict(
        self,
        observations: Any,
        states: Any = None,
        global_state: Any = None,
        *,
        value_scale: float = 1.0,
        runtime: Runtime | None = None,
    ) -> Prediction:
        """Return all of the network's outputs, for observations with any leading axes."""
        inputs, leading = self.spaces.observations.read(observations)
        for name, given in ((STATES, states), (GLOBAL_STATE, global_state)):
            if name not in self.model.input_shapes:
                continue
            shape = (*leading, *self.model.input_shapes[name])
            if given is None:
                given = np.zeros(shape)
            if np.shape(given) != shape:
                raise InputError(f"For these observations, {name} must have the shape {shape}, not {np.shape(given)}.")
            inputs[name] = np.asarray(given, np.float32).reshape(-1, shape[-1])

        outputs = (runtime or self.runtime).outputs(self.normalize(inputs), self.model.output_names)
        if self.baseline:
            outputs["values"] = self.values(inputs, np.zeros(row_count(inputs)))
        outputs["values"] = (outputs["values"] * value_scale).astype(np.float32)
        if self.config.central_critic and global_state is None:
            del outputs["values"]
        return Prediction({name: array.reshape(*leading, *array.shape[1:]) for name, array in outputs.items()})

    def normalize(self, inputs: Arrays) -> Arrays:
        normalized = dict(inputs)
        for name, normalizer in self.normalizers.items():
            if name in inputs:
                normalized[name] = normalizer(inputs[name])
        return normalized

    def blank_inputs(self, count: int) -> Arrays:
        """Return zero observations and states, and masks that allow everything."""
        dtypes = self.spaces.observations.dtypes
        inputs = {}
        for name, shape in self.model.input_shapes.items():
            inputs[name] = np.zeros((count, *shape), dtypes.get(name, np.float32))
        if self.config.action_masks:
            inputs[MASKS] = np.ones((count, self.distribution.logit_count), bool)
        return inputs

    def example_inputs(self, count: int) -> Arrays:
        """Return made-up inputs, for checks."""
        codec = self.spaces.observations
        examples = codec.encode(codec.examples(min(count, DISTINCT_EXAMPLES)))
        return self.blank_inputs(count) | take(examples, np.arange(count) % DISTINCT_EXAMPLES)

    def _baseline_inputs(self, inputs: Arrays) -> np.ndarray:
        normalized = self.normalize(inputs)
        return np.hstack([normalized[name] for name in self.spaces.observations.shapes])

    def begin_statistics(self, inputs: Arrays, ranks: Ranks) -> None:
        """Start the images' statistics at first sight, since raw pixels lie far outside a standardised range."""
        for name, normalizer in self.normalizers.items():
            if isinstance(normalizer, ImageNormalizer) and not normalizer.count:
                normalizer.update(inputs[name], ranks)

    def update_statistics(self, inputs: Arrays, times: np.ndarray, value_targets: np.ndarray, ranks: Ranks) -> None:
        """Refit any baseline to a batch, and add its observations to the normalisers."""
        if self.baseline:
            self.baseline.fit(self._baseline_inputs(inputs), times, value_targets, ranks)
        for name, normalizer in self.normalizers.items():
            normalizer.update(inputs[name], ranks)

    def check_network(self) -> None:
        """Try the network and the distribution before a run, and refuse them if PPO cannot train them."""
        if self.model.symbol is None:
            outputs = self.runtime.outputs(self._check_inputs(), self.model.output_names)
            shapes = {name: output.shape for name, output in outputs.items()}
        else:
            shapes = checks.traced_shapes(self.model)
        checks.check_output_shapes(shapes, self.distribution, value_head(self.config))
        if self.config.network_factory:
            checks.check_outputs(self.model, self.runtime, self._check_inputs(), self.distribution)
        self.check_traces_unchanged()

    def _check_inputs(self) -> Arrays:
        return self.normalize(self.example_inputs(checks.SAMPLES))

    def check_traces_unchanged(self) -> None:
        """Refuse a block or a distribution of the user's that no longer traces as it first did.

        The fast path and the saved policy hold the first trace.
        """
        sampler = self.distribution.sampler
        has_own_distribution = self.config.distribution not in DISTRIBUTIONS
        if sampler and has_own_distribution and not sampler.still_traces_alike():
            raise InputError(
                "The distribution reads a Python value that has changed, or calls np.random, and its traced graph "
                "cannot follow that. Make samples from `noise`. Keep a changing number in a parameter with "
                'grad_req="null" that hybrid_forward reads, and change it with learner.set_weights.'
            )
        has_own_block = has_own_distribution or self.config.network_factory
        if has_own_block and self.model.symbol is not None and not self.model.still_traces_alike():
            raise InputError(
                "The network or its distribution reads a Python value that has changed, or calls np.random, and its "
                'traced graph cannot follow that. Keep the value in a parameter with grad_req="null", and change it '
                "with learner.set_weights."
            )

    def parts(self) -> dict[str, Any]:
        """Return all that has a state, by its name in a policy file."""
        parts: dict[str, Any] = {"weights": self.model}
        for name, normalizer in self.normalizers.items():
            parts[_moments_name(name)] = normalizer
        if self.reward_scaler:
            parts["return_moments"] = self.reward_scaler
        if self.baseline:
            parts["baseline"] = self.baseline
        return parts

    def graphs(self) -> dict[str, Any]:
        """Return what lets a saved policy act with none of the user's code."""
        graphs: dict[str, Any] = {"graph": self.model.graph(), "sampler": None, "pads_images": self.pads_images}
        if self.distribution.sampler:
            graphs["sampler"] = self.distribution.sampler.state()
        return graphs

    def state(self) -> dict[str, Any]:
        return {name: part.state() for name, part in self.parts().items()}

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, part in self.parts().items():
            if name not in state:
                raise InputError(f"The config needs {name}, which is not in the checkpoint.")
            part.restore(state[name])


def holds_graphs(policy: Mapping[str, Any], config: Config) -> bool:
    """Return whether a policy file's content can act without building its network and its distribution again."""
    has_sampler = policy["sampler"] or config.distribution == "gaussian"
    return bool(has_sampler and policy["graph"])


def _moments_name(input_name: str) -> str:
    """Return the name under which a policy file holds an input's statistics."""
    if input_name == GLOBAL_STATE:
        return "global_state_moments"
    return "observation_moments" + input_name.removeprefix(OBSERVATIONS)
