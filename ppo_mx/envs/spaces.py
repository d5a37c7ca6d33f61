"""An env's two spaces: their codecs, when two envs' spaces match, and their form in a saved policy."""

import copy
import math
import operator
from collections.abc import Callable, Mapping, Sequence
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

LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
SAMPLE_OVERHEAD_BYTES = 500  # actions, values, flags and the Python objects that carry them
OUTPUT_BYTES = 24  # Each logit is held several times over, and drawn from in float64.
MEMORY_UNIT_BYTES = 16
VECTOR_COPIES = 6  # Vectors are also held normalised, with float64 intermediates.


class Spaces:
    """The observation space and the action space of one actor. With several agents, all have the same."""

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
        self.agents = list(agents)
        self.rows_per_env = max(len(agents), 1)
        self.global_state_size = global_state_size
        self.input_shapes: Shapes = dict(self.observations.shapes)
        """The shapes of what a network reads, less the masks and its memory."""
        if config.central_critic:
            self.input_shapes[GLOBAL_STATE] = (global_state_size + len(agents),)
        self._dropped = config.drop_observations
        self._check_settings(config)

    def _check_settings(self, config: Config) -> None:
        """Raise an InputError for a setting that these spaces give no meaning to."""
        action_space = self.actions.space
        if config.central_critic and not self.agents:
            raise InputError("central_critic is for several agents, so it needs a PettingZoo ParallelEnv.")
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
            raise InputError(
                f"baseline fitted does not support images, and the observation space is {self.observations.space}."
            )

    def find_error(self, observations: Arrays) -> tuple[int, str] | None:
        """Return the first row that no policy can act on and what it holds, or None."""
        for name, array in observations.items():
            if array.dtype == np.float32 and not all_finite(array):
                return np.argwhere(~np.isfinite(array))[0, 0], "a NaN or infinite observation"
            if name == MASKS:
                is_legal = self.actions.has_legal_action(array)
                if not is_legal.all():
                    return int(is_legal.argmin()), "a mask with no legal action"
        return None

    def refuse_oversized_rollout(self, config: Config, share_on_host: float = 1.0) -> None:
        """Raise an InputError if this host's fraction of a rollout would not fit in memory."""
        factors = {"num_envs": config.num_envs, "horizon": config.horizon}
        if config.paths:
            factors = {"paths": config.paths, "max_path_length": config.max_path_length}
        samples = math.prod(factors.values()) * self.rows_per_env
        outputs = sum(self.actions.sizes) + self.actions.real_count
        size = min(samples * self._sample_bytes(config, outputs), 10**30)  # A larger integer may not fit a float.
        product = " x ".join(f"{name} {value:,}" for name, value in factors.items())
        shapes = " and ".join(str(shape) for shape in self.input_shapes.values())
        what = f"A rollout of {product}, with observations of shape {shapes} and {outputs:,} outputs,"
        refuse_oversized(size * share_on_host, what)

    def _sample_bytes(self, config: Config, outputs: int) -> int:
        """Estimate the memory that one sample of a rollout takes."""
        total = SAMPLE_OVERHEAD_BYTES + outputs * OUTPUT_BYTES
        if config.memory != "none":
            total += config.memory_size * MEMORY_UNIT_BYTES
        for name, shape in self.input_shapes.items():
            if name not in self.observations.images:
                copies = VECTOR_COPIES
            elif config.normalize_pictures:
                copies = 2
            else:
                copies = 1
            if config.paths:  # Whole episodes are compacted once.
                copies += 1
            dtype = self.observations.dtypes.get(name, np.dtype(np.float32))
            total += math.prod(shape) * dtype.itemsize * copies
        return total

    def state(self) -> dict[str, Any]:
        """Return what a saved policy holds of the spaces."""
        return {
            "observation": _describe(self.observations.space),
            "action": _describe(self.actions.space),
            "agents": self.agents,
            "global_state_size": self.global_state_size,
            "layouts": self._layouts(),
        }

    def _layouts(self) -> dict[str, str]:
        return {path_name(leaf.path): leaf.layout for leaf in self.observations.leaves}

    @classmethod
    def from_state(cls, state: dict[str, Any], config: Config) -> "Spaces":
        """Return the spaces that `state` described."""
        return cls(
            _rebuild(state["observation"]),
            _rebuild(state["action"]),
            config,
            state["agents"],
            state["global_state_size"],
            state["layouts"],
        )

    def fitted_by(
        self, observation_space: Space[Any], action_space: Space[Any], agents: Sequence[str] = ()
    ) -> "Spaces":
        """Return these spaces for use with an env, or raise an InputError if the env's mean something else.

        The actions then come in the float type that the env declares.
        """
        _check_same_space(with_placeholders(observation_space, self._dropped), self.observations.space, _same_input)
        _check_same_space(action_space, self.actions.space, operator.eq)
        if set(agents) != set(self.agents):
            raise InputError(f"The env has the agents {list(agents)}, but the run had {self.agents}.")
        if leaves(action_space) == leaves(self.actions.space):
            return self
        fitted = copy.copy(self)
        fitted.actions = ActionCodec(in_order_of(self.actions.space, action_space))
        return fitted

    def arranged_like(self, other: "Spaces", config: Config) -> "Spaces | None":
        """Return these spaces in the other's order, or None if its weights would mean something else here.

        The bounds of observations may differ.
        """
        if _input_meaning(self.observations) != _input_meaning(other.observations):
            return None
        if _comparable(self.actions.space) != _comparable(other.actions.space):
            return None
        agents = self.agents
        if GLOBAL_STATE in self.input_shapes and GLOBAL_STATE in other.input_shapes:
            if set(self.agents) != set(other.agents) or self.global_state_size != other.global_state_size:
                return None
            agents = other.agents
        observation_space = in_order_of(other.observations.space, self.observations.space)
        action_space = in_order_of(other.actions.space, self.actions.space)
        return Spaces(observation_space, action_space, config, agents, self.global_state_size, self._layouts())


def _input_meaning(codec: ObservationCodec) -> dict[Path, Any]:
    """Return what decides how each leaf reaches a network. A dropped leaf has None."""
    meaning: dict[Path, Any] = dict.fromkeys(leaves(codec.space))
    for leaf in codec.leaves:
        starts = np.ravel(getattr(leaf.space, "start", ())).tolist()
        meaning[leaf.path] = (leaf.shape, leaf.axes, leaf.space.shape, starts)
    return meaning


def _check_same_space(now: Space[Any], saved: Space[Any], is_same_leaf: Callable[[Any, Any], bool]) -> None:
    now_leaves = _comparable(now)
    saved_leaves = _comparable(saved)
    has_same_parts = now_leaves.keys() == saved_leaves.keys()
    if has_same_parts and all(is_same_leaf(leaf, saved_leaves[path]) for path, leaf in now_leaves.items()):
        return
    raise InputError(
        f"The env has the space {now}, but the run had {saved}. "
        "A policy cannot run with different observations or actions, so keep the settings that determine them."
    )


def _same_input(first: Space[Any], second: Space[Any]) -> bool:
    """Return whether two comparable leaves match. A Box of floats with no upper bounds matches any bounds."""
    if first == second:
        return True
    if not (isinstance(first, spaces.Box) and isinstance(second, spaces.Box)):
        return False
    if first.shape != second.shape or not first.dtype == second.dtype == np.float32:
        return False
    return bool((first.high == LARGEST_FLOAT32).all() or (second.high == LARGEST_FLOAT32).all())


def _comparable(space: Space[Any]) -> dict[Path, Space[Any]]:
    """Return the leaves, with each Box of floats in float32. EnvPool declares float64 where Gymnasium does not."""
    comparable = leaves(space)
    for path, leaf in comparable.items():
        if isinstance(leaf, spaces.Box) and np.issubdtype(leaf.dtype, np.floating):
            comparable[path] = spaces.Box(_to_float32(leaf.low), _to_float32(leaf.high))
    return comparable


def _to_float32(bounds: np.ndarray) -> np.ndarray:
    return np.asarray(bounds.astype(np.float64).clip(-LARGEST_FLOAT32, LARGEST_FLOAT32), np.float32)


def _describe(space: Any) -> dict[str, Any]:
    """Return a space as values that a file can hold."""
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
    """Return the space that `_describe` described."""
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
            return spaces.Tuple([_rebuild(part) for part in data["parts"]])
    return spaces.Dict([(key, _rebuild(part)) for key, part in zip(data["keys"], data["parts"], strict=True)])
