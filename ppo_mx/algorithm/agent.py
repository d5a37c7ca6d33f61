"""The agent: a model and the statistics around it. This is all that a saved policy holds."""

from typing import Any

import numpy as np

from ppo_mx.algorithm import network
from ppo_mx.algorithm.baseline import FittedBaseline
from ppo_mx.algorithm.distributions import Distribution
from ppo_mx.algorithm.normalization import ObservationNormalizer, PictureNormalizer, RewardScaler, running_returns
from ppo_mx.algorithm.rollout import Rollout
from ppo_mx.arrays import MASKS, OBSERVATIONS, STATES, Arrays
from ppo_mx.backend import open_backend
from ppo_mx.backend.engine import Tensor
from ppo_mx.backend.interface import Backend
from ppo_mx.backend.model import Model
from ppo_mx.config import Config
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError, RunError
from ppo_mx.parallel.ranks import Ranks


class Agent:
    """Its methods take inputs as the envs give them, not yet normalised, and with any masks and states."""

    def __init__(self, config: Config, spaces: Spaces, model: Model | None = None, rank: int = 0) -> None:
        """Without a stored `model`, the config's network is built."""
        self.config, self.spaces = config, spaces
        self.distribution = Distribution(spaces.actions.sizes, spaces.actions.real_count)
        self.model = model or network.build_model(config, spaces.observations, self.distribution, rank)
        self.backend = open_backend(self.model, eager=config.eager)
        """In float32, whatever the precision of training."""
        self.has_memory = STATES in self.model.input_shapes
        codec = spaces.observations
        self.normalizers: dict[str, ObservationNormalizer] = {}
        for name, shape in codec.shapes.items():
            if name in network.normalized_pictures(config, codec):
                self.normalizers[name] = PictureNormalizer(shape)
            elif config.normalize_observations and name not in codec.pictures:
                self.normalizers[name] = ObservationNormalizer(shape)
        self.reward_scaler = RewardScaler() if config.scale_rewards else None
        size = sum(shape[0] for shape in codec.shapes.values())
        self.baseline = FittedBaseline(size, config.baseline_ridge) if config.baseline == "fitted" else None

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
        return inputs | {name: normalizer(inputs[name]) for name, normalizer in self.normalizers.items()}

    def as_block_input(self, name: str, normalized: Tensor) -> Tensor:
        return network.as_block_input(self.config, self.spaces.observations, name, normalized)

    def act(
        self,
        inputs: Arrays,
        rng: np.random.Generator,
        epsilon: float = 0.0,
        greedy: bool = False,
        noise_seed: int | None = None,
        backend: Backend | None = None,
    ) -> Arrays:
        """The `actions`, the distribution's `outputs`, the `values`, and with memory the next `states`.

        With gSDE, calls that share a `noise_seed` share the function from state to noise.
        """
        names = ["outputs", "values"] + [STATES] * self.has_memory + [network.NOISE_BASIS] * (noise_seed is not None)
        result = (backend or self.backend).outputs(self.normalize(inputs), names)
        if not np.isfinite(result["outputs"]).all():
            raise RunError("The network gave a NaN or infinite output.")
        if (masks := inputs.get(MASKS)) is not None:
            self.distribution.apply_masks(result["outputs"], masks)
        noise = None
        if noise_seed is not None:
            basis = result.pop(network.NOISE_BASIS)
            noise = (basis * np.random.default_rng(noise_seed).standard_normal(basis.shape, np.float32)).sum(axis=2)
        result["actions"] = self.distribution.sample(result["outputs"], rng, epsilon, greedy, masks, noise)
        return result

    def values(self, inputs: Arrays, times: np.ndarray) -> np.ndarray:
        """In scaled reward units. Only the fitted baseline reads `times`, the steps into each episode."""
        if self.baseline:
            return self.baseline.predict(self._as_vectors(self.normalize(inputs)), times)
        return self.backend.outputs(self.normalize(inputs), ["values"])["values"]

    def _as_vectors(self, inputs: Arrays) -> np.ndarray:
        return np.hstack([inputs[name] for name in self.spaces.observations.shapes])

    def begin_statistics(self, inputs: Arrays, ranks: Ranks) -> None:
        """Raw pixels lie far outside a standardised picture's range, so those statistics begin at first sight."""
        for name, normalizer in self.normalizers.items():
            if isinstance(normalizer, PictureNormalizer) and not normalizer.count:
                normalizer.update(inputs[name], ranks)

    def update_reward_scale(self, rollout: Rollout, carried_returns: np.ndarray, ranks: Ranks) -> None:
        if self.reward_scaler:
            returns, carried_returns[:] = running_returns(
                rollout.rewards, rollout.ended, carried_returns, self.config.gamma
            )
            self.reward_scaler.update(rollout.flat(returns), ranks)

    def update_statistics(self, rollout: Rollout, batch: Arrays, ranks: Ranks) -> None:
        if self.baseline:
            self.baseline.fit(self._as_vectors(batch), rollout.flat(rollout.times), batch["value_targets"], ranks)
        for name, normalizer in self.normalizers.items():
            normalizer.update(rollout.flat(rollout.inputs[name]), ranks)

    def parts(self) -> dict[str, Any]:
        """All that has a state, by its name in a policy file."""
        moments = {
            f"observation_moments{name.removeprefix(OBSERVATIONS)}": part for name, part in self.normalizers.items()
        }
        parts = {"weights": self.model, **moments, "return_moments": self.reward_scaler, "baseline": self.baseline}
        return {name: part for name, part in parts.items() if part}

    def state(self) -> dict[str, Any]:
        return {name: part.state() for name, part in self.parts().items()}

    def restore(self, state: dict[str, Any]) -> None:
        for name, part in self.parts().items():
            if name not in state:
                raise InputError(f"The config asks for {name}, which the checkpoint does not hold.")
            part.restore(state[name])
