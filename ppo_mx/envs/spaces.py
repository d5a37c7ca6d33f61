"""An env's two spaces: their codecs, and their form in a saved policy."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ppo_mx.arrays import GLOBAL_STATE, MASKS, Arrays, Shapes, all_finite
from ppo_mx.config import Config
from ppo_mx.config.schedules import highest
from ppo_mx.envs.actions import ActionCodec
from ppo_mx.envs.nesting import Path, in_order_of, leaves, path_name, with_placeholders
from ppo_mx.envs.observations import ObservationCodec
from ppo_mx.errors import InputError
from ppo_mx.parallel.hardware import refuse_oversized

SAMPLE_OVERHEAD_BYTES = 500  # actions, values, flags and the Python objects that carry them
OUTPUT_BYTES = 24  # Each logit is held several times over, and drawn from in float64.


class Spaces:
    """Those of one actor. With several agents, all have the same."""

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: Config,
        agents: Sequence[str] = (),
        global_state_size: int = 0,
        layouts: Mapping[str, str] | None = None,
    ) -> None:
        self.observations = ObservationCodec(observation_space, config, layouts or {})
        self.actions = ActionCodec(action_space)
        self.agents, self.rows_per_env = list(agents), len(agents) or 1
        self.global_state_size, self._dropped = global_state_size, config.drop_observations
        self.input_shapes: Shapes = dict(self.observations.shapes)
        if config.central_critic:
            if not agents:
                raise InputError("central_critic is for several agents, so it needs a PettingZoo ParallelEnv.")
            self.input_shapes[GLOBAL_STATE] = (global_state_size + len(agents),)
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
        if self.observations.images and config.baseline == "fitted":
            raise InputError(f"baseline fitted is not for pictures, and the observation space is {observation_space}.")

    def find_error(self, observations: Arrays) -> tuple[int, str] | None:
        """The first row that no policy can act on, and what it holds."""
        for name, array in observations.items():
            if array.dtype == np.float32 and not all_finite(array):
                return np.argwhere(~np.isfinite(array))[0, 0], "a NaN or infinite observation"
            if name == MASKS and not (legal := self.actions.has_legal_action(array)).all():
                return int(legal.argmin()), "a mask with no legal action"
        return None

    def refuse_oversized_rollout(self, config: Config, share_on_host: float = 1.0) -> None:
        names = ("paths", "max_path_length") if config.paths else ("num_envs", "horizon")
        outputs = sum(self.actions.sizes) + self.actions.real_count
        sample_bytes = (
            SAMPLE_OVERHEAD_BYTES + outputs * OUTPUT_BYTES + (config.memory != "none") * config.memory_size * 16
        )
        for name, shape in self.input_shapes.items():
            # Vectors are also held normalised, with float64 intermediates. Whole episodes are compacted once.
            copies = 1 + bool(config.normalize_pictures) if name in self.observations.images else 6
            itemsize = self.observations.dtypes.get(name, np.dtype(np.float32)).itemsize
            sample_bytes += math.prod(shape) * itemsize * (copies + bool(config.paths))
        factors = " x ".join(f"{name} {getattr(config, name):,}" for name in names)
        shapes = " and ".join(map(str, self.input_shapes.values()))
        samples = math.prod(getattr(config, name) for name in names) * self.rows_per_env
        what = f"A rollout of {factors}, with observations of shape {shapes} and {outputs:,} outputs,"
        refuse_oversized(min(samples * sample_bytes, 10**30) * share_on_host, what)

    def state(self) -> dict[str, Any]:
        return {
            "observation": _describe(self.observations.space),
            "action": _describe(self.actions.space),
            "agents": self.agents,
            "global_state_size": self.global_state_size,
            "layouts": {path_name(leaf.path): leaf.layout for leaf in self.observations.leaves},
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], config: Config) -> "Spaces":
        more = state["agents"], state["global_state_size"], state["layouts"]
        return cls(_rebuild(state["observation"]), _rebuild(state["action"]), config, *more)

    def fitted_by(
        self, observation_space: Space[Any], action_space: Space[Any], agents: Sequence[str] = ()
    ) -> "Spaces":
        """These spaces, if an env's mean the same. Its actions come in the float type that it declares."""
        pairs = (
            (with_placeholders(observation_space, self._dropped), self.observations.space),
            (action_space, self.actions.space),
        )
        for now, saved in pairs:
            if _comparable(now) != _comparable(saved):
                raise InputError(f"The env has the space {now}, but the run had {saved}.")
        if set(agents) != set(self.agents):
            raise InputError(f"The env has the agents {list(agents)}, but the run had {self.agents}.")
        if leaves(action_space) == leaves(self.actions.space):
            return self
        fitted = copy.copy(self)
        fitted.actions = ActionCodec(in_order_of(self.actions.space, action_space))
        return fitted

    def arranged_like(self, other: "Spaces", config: Config) -> "Spaces | None":
        """In the other's order, if its weights would mean the same here. Bounds of observations may differ."""

        is_central = GLOBAL_STATE in self.input_shapes and GLOBAL_STATE in other.input_shapes

        def meaning(each: Spaces) -> Any:
            observed = {
                leaf.path: (
                    leaf.shape,
                    leaf.axes,
                    leaf.space.shape,
                    np.ravel(getattr(leaf.space, "start", ())).tolist(),
                )
                for leaf in each.observations.leaves
            }
            team = (set(each.agents), each.global_state_size) if is_central else None
            return observed, leaves(each.observations.space).keys(), _comparable(each.actions.space), team

        if meaning(self) != meaning(other):
            return None
        pairs = (other.observations.space, self.observations.space), (other.actions.space, self.actions.space)
        observations, actions = (in_order_of(*pair) for pair in pairs)
        agents = other.agents if is_central else self.agents
        return Spaces(observations, actions, config, agents, self.global_state_size, self.state()["layouts"])


def _comparable(space: Space[Any]) -> dict[Path, Any]:
    """With each Box of floats in float32. EnvPool declares float64 where Gymnasium declares float32."""
    largest = float(np.finfo(np.float32).max)

    def narrowed(bounds: np.ndarray) -> np.ndarray:
        return np.asarray(bounds.astype(np.float64).clip(-largest, largest), np.float32)

    return {
        path: spaces.Box(narrowed(leaf.low), narrowed(leaf.high))
        if isinstance(leaf, spaces.Box) and np.issubdtype(leaf.dtype, np.floating)
        else leaf
        for path, leaf in leaves(space).items()
    }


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
