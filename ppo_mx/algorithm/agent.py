"""The agent: a model and the statistics around it. This is all that a saved policy holds."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ppo_mx.algorithm.baseline import FittedBaseline
from ppo_mx.algorithm.normalization import ObservationNormalizer, RewardScaler
from ppo_mx.algorithm.rollout import Decision
from ppo_mx.config.settings import Config
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError, RunError

Forward = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Agent:
    """Its methods take observations as `ObservationCodec` gives them, not yet normalised."""

    def __init__(self, config: Config, spaces: Spaces, rank: int = 0) -> None:
        from ppo_mx.backend import engine, model

        self.config = config
        self.spaces = spaces
        self.model = model.Model(config, spaces, engine.context(config.device, rank))
        codec = spaces.observations
        normalizes = config.normalize_observations and not codec.is_picture
        self.normalizer = ObservationNormalizer(codec.shape) if normalizes else None
        self.reward_scaler = RewardScaler() if config.scale_rewards else None
        self.baseline = FittedBaseline(codec.shape[0], config.baseline_ridge) if config.baseline == "fitted" else None

    @property
    def reward_scale(self) -> float:
        return self.reward_scaler.scale if self.reward_scaler else 1.0

    def normalize(self, observations: np.ndarray) -> np.ndarray:
        return self.normalizer(observations) if self.normalizer else observations

    def decide(
        self,
        observations: np.ndarray,
        rng: np.random.Generator,
        epsilon: float = 0.0,
        greedy: bool = False,
        forward: Forward | None = None,
    ) -> Decision:
        """Act uniformly with chance `epsilon`. Otherwise take the best action if `greedy`, or sample one.

        `forward` stands in for the model's own float32 pass.
        """
        outputs, values = (forward or self.model.forward)(self.normalize(observations))
        if not np.isfinite(outputs).all():
            raise RunError("The network gave a NaN or infinite output.")
        return Decision(self.model.distribution.sample(outputs, rng, epsilon, greedy), outputs, values)

    def values(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        """In scaled reward units. Only the fitted baseline reads `times`, the steps into each episode."""
        inputs = self.normalize(observations)
        return self.baseline.predict(inputs, times) if self.baseline else self.model.forward(inputs)[1]

    def _parts(self) -> dict[str, Any]:
        parts = {
            "weights": self.model,
            "observation_moments": self.normalizer,
            "return_moments": self.reward_scaler,
            "baseline": self.baseline,
        }
        return {name: part for name, part in parts.items() if part}

    def state(self) -> dict[str, Any]:
        return {name: part.state() for name, part in self._parts().items()}

    def restore(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            if name not in state:
                raise InputError(f"The config asks for {name}, which the checkpoint does not hold.")
            part.restore(state[name])
