"""The agent: a model and the statistics around it. This is all that a saved policy holds."""

import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppo_mx import seeds
from ppo_mx.algorithm import architecture
from ppo_mx.algorithm.action_distribution import ActionDistribution
from ppo_mx.algorithm.baseline import FittedBaseline
from ppo_mx.algorithm.normalization import ImageNormalizer, ObservationNormalizer, RewardScaler, running_returns
from ppo_mx.algorithm.policy_block import NOISE_BASIS, PolicyBlock
from ppo_mx.algorithm.sampler import Sampler, make_distribution
from ppo_mx.algorithm.transitions import Transitions
from ppo_mx.arrays import GLOBAL_STATE, MASKS, OBSERVATIONS, STATES, Arrays, all_finite, take
from ppo_mx.config import Config
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError, RunError
from ppo_mx.fields import Prediction
from ppo_mx.parallel.ranks import Ranks
from ppo_mx.runtime import open_runtime
from ppo_mx.runtime.engine import context, mx
from ppo_mx.runtime.interface import Runtime
from ppo_mx.runtime.model import Model


class Agent:
    """Its methods take inputs as the envs give them, not yet normalised, and with any masks and states."""

    def __init__(
        self, config: Config, spaces: Spaces, saved: Mapping[str, Any] | None = None, local_rank: int = 0
    ) -> None:
        """What the `saved` policy holds as a graph needs no code. The rest is built from the config."""
        self.config, self.spaces = config, spaces
        self.input_gains = architecture.block_input_gains(config, spaces.observations)
        if saved is None:  # A factory may draw weights itself.
            mx.random.seed(seeds.integer_seed(config.seed, seeds.Stream.WEIGHTS, 1))
        size, sampler = spaces.actions.real_count, None
        if saved and saved["sampler"]:
            sampler = Sampler.from_state(saved["sampler"], size)
        elif size:
            sampler = Sampler(make_distribution(config, size), config.eager)
        self.distribution = ActionDistribution(spaces.actions.sizes, sampler)
        if saved:
            self.model = Model.of_graph(saved["graph"], saved["weights"], mx.cpu())
        else:
            network = architecture.build_network(config, spaces.observations, self.distribution.network_outputs)
            critic = architecture.build_critic(config)
            block = PolicyBlock(network, self.distribution, self.input_gains, critic, config.value_bins)
            self.model = Model.of_block(block, spaces.input_shapes, context(config.device, local_rank), config.eager)
        self.runtime = open_runtime(self.model, eager=config.eager)
        """In float32, whatever the precision of training."""
        self.has_memory = STATES in self.model.input_shapes
        codec = spaces.observations
        self.normalizers: dict[str, ObservationNormalizer] = {}
        for name, shape in spaces.input_shapes.items():
            if name in architecture.normalized_pictures(config, codec):
                self.normalizers[name] = ImageNormalizer(shape, config.observation_clip)
            elif config.normalize_observations and name not in codec.images:
                self.normalizers[name] = ObservationNormalizer(shape, config.observation_clip)
        self.reward_scaler = RewardScaler() if config.scale_rewards else None
        size = sum(shape[0] for shape in codec.shapes.values())
        self.baseline = FittedBaseline(size, config.baseline_ridge) if config.baseline == "fitted" else None
        # Otherwise one large batch after the rollout is cheaper than a small one in each step.
        values_are_free = not self.baseline and self.model.layers_only_for("values") == 1
        self._acting_outputs = ["outputs"] + ["values"] * values_are_free + [STATES] * self.has_memory

    @property
    def reward_scale(self) -> float:
        return self.reward_scaler.scale if self.reward_scaler else 1.0

    def blank_inputs(self, count: int) -> Arrays:
        """Zero observations and states, and masks that allow everything."""
        dtypes = self.spaces.observations.dtypes
        shapes = self.model.input_shapes.items()
        inputs = {name: np.zeros((count, *shape), dtypes.get(name, np.float32)) for name, shape in shapes}
        return (
            inputs | {MASKS: np.ones((count, self.distribution.logit_count), bool)}
            if self.config.action_masks
            else inputs
        )

    def normalize(self, inputs: Arrays) -> Arrays:
        if not self.normalizers:
            return inputs
        return inputs | {name: scale(inputs[name]) for name, scale in self.normalizers.items() if name in inputs}

    def example_inputs(self, count: int) -> Arrays:
        """Made-up observations, for checks."""
        codec = self.spaces.observations
        return self.blank_inputs(count) | take(codec.encode(codec.examples(min(count, 16))), np.arange(count) % 16)

    def act(
        self,
        inputs: Arrays,
        rng: np.random.Generator,
        epsilon: float = 0.0,
        greedy: bool = False,
        noise_seed: int | None = None,
        runtime: Runtime | None = None,
    ) -> Arrays:
        """The `actions`, the same as `squashed` for the env, the `outputs`, any next `states`, and free `values`.

        With gSDE, calls that share a `noise_seed` share the function from state to noise.
        """
        names = self._acting_outputs + [NOISE_BASIS] * (noise_seed is not None)
        result = (runtime or self.runtime).outputs(self.normalize(inputs), names)
        if not all_finite(result["outputs"]):
            raise RunError("The network gave a NaN or infinite output.")
        if (masks := inputs.get(MASKS)) is not None:
            self.distribution.apply_masks(result["outputs"], masks)
        noise = None
        if noise_seed is not None:
            basis = result.pop(NOISE_BASIS)
            noise = (basis * np.random.default_rng(noise_seed).standard_normal(basis.shape, np.float32)).sum(axis=2)
            noise /= np.exp(result["outputs"][:, -noise.shape[1] :])
        result["actions"], result["squashed"] = self.distribution.sample(
            result["outputs"], rng, epsilon, greedy, masks, noise
        )
        return result

    def values(self, inputs: Arrays, times: np.ndarray) -> np.ndarray:
        """In scaled reward units. Only the fitted baseline reads `times`, the steps into each episode."""
        if self.baseline:
            return self.baseline.predict(self._as_vectors(self.normalize(inputs)), times)
        return self.runtime.outputs(self.normalize(inputs), ["values"])["values"]

    def predict(
        self, observations: Any, states: Any = None, global_state: Any = None, *, value_scale: float = 1.0
    ) -> Prediction:
        """All of the network's outputs, for observations with any leading axes. A central critic needs the state."""
        inputs, leading = self.spaces.observations.read(observations)
        for name, given in ((STATES, states), (GLOBAL_STATE, global_state)):
            if name in self.model.input_shapes:
                shape = (*leading, *self.model.input_shapes[name])
                if given is not None and np.shape(given) != shape:
                    raise InputError(
                        f"For these observations, {name} must have the shape {shape}, not {np.shape(given)}."
                    )
                inputs[name] = np.asarray(np.zeros(shape) if given is None else given, np.float32).reshape(
                    -1, shape[-1]
                )
        outputs = self.runtime.outputs(self.normalize(inputs), self.model.output_names)
        values = self.values(inputs, np.zeros(len(outputs["values"]))) if self.baseline else outputs["values"]
        outputs["values"] = (values * value_scale).astype(np.float32)
        if self.config.central_critic and global_state is None:
            del outputs["values"]
        return Prediction({name: array.reshape(*leading, *array.shape[1:]) for name, array in outputs.items()})

    def _as_vectors(self, inputs: Arrays) -> np.ndarray:
        return np.hstack([inputs[name] for name in self.spaces.observations.shapes])

    def begin_statistics(self, inputs: Arrays, ranks: Ranks) -> None:
        """Raw pixels lie far outside a standardised picture's range, so those statistics begin at first sight."""
        for name, normalizer in self.normalizers.items():
            if isinstance(normalizer, ImageNormalizer) and not normalizer.count:
                normalizer.update(inputs[name], ranks)

    def update_reward_scale(self, rollout: Transitions, carried_returns: np.ndarray, ranks: Ranks) -> None:
        if self.reward_scaler:
            returns, carried_returns[:] = running_returns(
                rollout.rewards, rollout.ended, carried_returns, self.config.gamma
            )
            self.reward_scaler.update(rollout.flat(returns), ranks)

    def update_statistics(self, rollout: Transitions, value_targets: np.ndarray, ranks: Ranks) -> None:
        if self.baseline:
            vectors = self._as_vectors(self.normalize(rollout.flat_inputs()))
            self.baseline.fit(vectors, rollout.flat(rollout.times), value_targets, ranks)
        for name, normalizer in self.normalizers.items():
            normalizer.update(rollout.flat(rollout.inputs[name]), ranks)

    def check_network(self) -> None:
        importlib.import_module("ppo_mx.run.checks").check_network(self)  # SHIM

    def check_traces_unchanged(self) -> None:
        importlib.import_module("ppo_mx.run.checks").check_network_is_unchanged(self)  # SHIM

    def parts(self) -> dict[str, Any]:
        """All that has a state, by its name in a policy file."""
        moments = {
            f"{name}_moments" if name == GLOBAL_STATE else f"observation_moments{name.removeprefix(OBSERVATIONS)}": part
            for name, part in self.normalizers.items()
        }
        parts = {"weights": self.model, **moments, "return_moments": self.reward_scaler, "baseline": self.baseline}
        return {name: part for name, part in parts.items() if part}

    def graphs(self) -> dict[str, Any]:
        """What lets a saved policy act with none of the user's code."""
        return {"graph": self.model.graph(), "sampler": self.distribution.sampler and self.distribution.sampler.state()}

    def state(self) -> dict[str, Any]:
        return {name: part.state() for name, part in self.parts().items()}

    def restore(self, state: dict[str, Any]) -> None:
        for name, part in self.parts().items():
            if name not in state:
                raise InputError(f"The config asks for {name}, which the checkpoint does not hold.")
            part.restore(state[name])
