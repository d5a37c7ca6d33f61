"""An env's two spaces: their codecs, and their form in a saved policy."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ppo_mx.arrays import MASKS, Arrays
from ppo_mx.config import Config
from ppo_mx.config.schedules import highest
from ppo_mx.envs.actions import ActionCodec
from ppo_mx.envs.observations import ObservationCodec
from ppo_mx.errors import InputError


class Spaces:
    def __init__(self, observation_space: Space[Any], action_space: Space[Any], config: Config) -> None:
        self.observations = ObservationCodec(observation_space, config)
        self.actions = ActionCodec(action_space)
        if not self.actions.sizes and highest(config.epsilon) > 0:
            raise InputError(
                f"epsilon is for discrete actions, but the action space is {action_space}. "
                "Set --epsilon 0, or start from the continuous preset."
            )
        if not self.actions.sizes and config.action_masks:
            raise InputError(f"action_masks is for discrete actions, but the action space is {action_space}.")
        for name in ("gsde_interval", "distribution", "state_dependent_std"):
            if not self.actions.real_count and getattr(config, name) != getattr(Config, name):
                raise InputError(f"{name} is for continuous actions, but the action space is {action_space}.")
        if self.observations.pictures and config.baseline == "fitted":
            raise InputError(f"baseline fitted is not for pictures, and the observation space is {observation_space}.")

    def find_fault(self, observations: Arrays) -> tuple[int, str] | None:
        """The first row that no policy can act on, and what it holds."""
        for name, array in observations.items():
            if array.dtype == np.float32 and not np.isfinite(array).all():
                return np.argwhere(~np.isfinite(array))[0, 0], "a NaN or infinite observation"
            if name == MASKS and not (legal := self.actions.has_legal_action(array)).all():
                return int(legal.argmin()), "a mask with no legal action"
        return None

    def state(self) -> dict[str, Any]:
        return {"observation": _describe(self.observations.space), "action": _describe(self.actions.space)}

    @classmethod
    def from_state(cls, state: dict[str, Any], config: Config) -> "Spaces":
        return cls(_rebuild(state["observation"]), _rebuild(state["action"]), config)

    def check_same(self, other: "Spaces") -> None:
        for now, saved in ((other.observations, self.observations), (other.actions, self.actions)):
            if now.space != saved.space:  # type: ignore[attr-defined]
                raise InputError(f"The env has the space {now.space}, but the run had {saved.space}.")  # type: ignore[attr-defined]


def _describe(space: Any) -> dict[str, Any]:
    match space:
        case spaces.Box():
            return {"kind": "Box", "low": space.low, "high": space.high}
        case spaces.Discrete():
            return {"kind": "Discrete", "sizes": np.array(space.n), "starts": np.array(space.start)}
        case spaces.MultiDiscrete():
            return {"kind": "MultiDiscrete", "sizes": space.nvec, "starts": space.start}
        case spaces.MultiBinary():
            return {"kind": "MultiBinary", "sizes": np.array(space.n)}
        case spaces.Tuple():
            return {"kind": "Tuple", "parts": [_describe(part) for part in space]}
    return {"kind": "Dict", "keys": list(space), "parts": [_describe(part) for part in space.values()]}


def _rebuild(data: dict[str, Any]) -> Space[Any]:
    match data["kind"]:
        case "Box":
            return spaces.Box(data["low"], data["high"], dtype=data["low"].dtype)
        case "Discrete":
            return spaces.Discrete(int(data["sizes"]), start=int(data["starts"]), dtype=data["sizes"].dtype)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["sizes"], dtype=data["sizes"].dtype, start=data["starts"])
        case "MultiBinary":
            return spaces.MultiBinary(data["sizes"].tolist())
        case "Tuple":
            return spaces.Tuple(map(_rebuild, data["parts"]))
    return spaces.Dict(list(zip(data["keys"], map(_rebuild, data["parts"]), strict=True)))
