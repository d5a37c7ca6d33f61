"""A trained policy, as users call it."""

import copy
import operator
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from gymnasium import Space

from ppo_mx.arrays import GLOBAL_STATE, MASKS, OBSERVATIONS, STATES, Arrays, Prediction, grouped, row_count
from ppo_mx.config import Config
from ppo_mx.envs.actions import encode_mask
from ppo_mx.envs.observations import ObservationError
from ppo_mx.errors import InputError

if TYPE_CHECKING:  # It imports MXNet.
    from ppo_mx.algorithm.agent import Agent


class Saved(Protocol):
    """Where a loaded policy gets what needs the run's own code."""

    def config(self) -> Config: ...

    def rebuilt_agent(self, **changes: Any) -> "Agent": ...


class Policy:
    """A trained policy, as `ppo_mx.load` returns it. It applies the saved normalisation, and never updates it."""

    def __init__(self, agent: "Agent", step: int, seed: int | None = None, saved: Saved | None = None) -> None:
        self._agent = agent
        self._rng = np.random.default_rng(seed)
        self._saved = saved
        self._noise_seed = 0
        self._sampled_steps = 0
        self.step: int = step
        """The number of steps that it was trained for."""
        self.observation_space: Space[Any] = agent.spaces.observations.space
        """That of the env, or of one agent."""
        self.action_space: Space[Any] = agent.spaces.actions.space
        """That of the env, or of one agent."""
        self.has_memory: bool = agent.has_memory
        """Whether it must be called with `act_with_memory`."""

    @cached_property
    def config(self) -> Config:
        """Its settings. If the run has a config class of its own, the first use of this imports it."""
        if self._saved is None:
            return self._agent.config
        return self._saved.config()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Policy":
        """Return a policy with the weights as they are now, which further training leaves alone."""
        copied = copy.copy(self)
        copied._rng = copy.deepcopy(self._rng)
        if self._saved is None:  # A loaded agent never changes.
            copied._agent = self._agent.copy()
        return copied

    def act(self, observations: Any, deterministic: bool = False, *, masks: Any = None) -> np.ndarray:
        """Choose B actions, which the env accepts as they are. Epsilon is not applied.

        With gSDE each call counts as a step, and the noise is held for `gsde_interval` of them, as in training.

        Args:
            observations: B observations as the env gives them, in a list or an array.
            deterministic: Take the most likely action, and not a sample.
            masks: A mask of legal actions for each observation. A policy that was trained with masks needs them.
        """
        if self.has_memory:
            raise InputError(
                "This policy has memory. Call `actions, states = policy.act_with_memory(observations, states)`."
            )
        actions, _ = self.act_with_memory(observations, deterministic=deterministic, masks=masks)
        return actions

    def act_with_memory(
        self,
        observations: Any,
        states: Any = None,
        starts: Any = None,
        *,
        deterministic: bool = False,
        masks: Any = None,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Choose B actions, and return them with the memory's states for the next call.

        Args:
            observations: B observations as the env gives them, in a list or an array.
            states: (B, S), from the last call. None means a state of zeros.
            starts: (B,) booleans. True resets the memory, where an episode has just begun.
            deterministic: As in `act`.
            masks: As in `act`.
        """
        inputs = self._inputs(observations, states, starts)
        if masks is not None or self._agent.config.action_masks:
            inputs[MASKS] = self._encode_masks(masks, row_count(inputs))
        noise_seed = None
        if not deterministic:
            noise_seed = self._next_noise_seed()
        choice = self._agent.act(inputs, self._rng, greedy=deterministic, noise_seed=noise_seed)
        return self._agent.spaces.actions.decode(choice["squashed"]), choice.get(STATES)

    def value(self, observations: Any, states: Any = None) -> np.ndarray:
        """Estimate (B,) discounted returns, in the env's units. A fitted baseline assumes time step 0.

        Args:
            observations: B observations as the env gives them, in a list or an array.
            states: (B, S), with memory.
        """
        if self._agent.config.central_critic:
            raise InputError("A central critic reads the whole env's state. Use predict(..., global_state=).")
        inputs = self._inputs(observations, states)
        values = self._agent.values(inputs, times=np.zeros(row_count(inputs)))
        return (values * self._agent.reward_scale).astype(np.float32)

    def predict(
        self,
        observations: Any,
        states: Any = None,
        *,
        masks: Any = None,
        global_state: Any = None,
        from_rollout: bool | None = None,
    ) -> Prediction:
        """Return all of the network's outputs, for example to distil this policy. Values are in the env's units.

        Args:
            observations: A batch as the env gives them, or a rollout's or a batch's, with any leading axes.
            states: (..., S), with memory.
            masks: Masks of legal actions. An illegal action's logit becomes -1e9.
            global_state: (..., G), as a rollout holds it. Without it, a central critic gives no `values`.
            from_rollout: True if `observations` come from a rollout or a batch, and False if from the env. It is needed
                only where both have the same shape.
        """
        agent = self._agent
        codec = agent.spaces.observations
        if from_rollout is None:
            from_rollout = codec.leading_axes(observations) is not None
            if from_rollout and codec.is_ambiguous:
                raise InputError(
                    "These observations could come from the env or from a rollout. Pass from_rollout=False or True."
                )
        if from_rollout:
            self._refuse_unusable(codec.read(observations)[0])
        else:
            observations = grouped(self._inputs(observations, states), OBSERVATIONS)
        if not all(np.isfinite(given).all() for given in (states, global_state) if given is not None):
            raise InputError("A state is NaN or infinite.")
        prediction = agent.predict(observations, states, global_state, value_scale=agent.reward_scale)
        if masks is not None:
            outputs = prediction.outputs.reshape(-1, agent.distribution.width)
            if isinstance(masks, np.ndarray):
                masks = masks.reshape(len(outputs), -1)
            agent.distribution.apply_masks(outputs, self._encode_masks(masks, len(outputs)))
        return prediction

    def to_gluon(self, block: Any = None, *, allow_missing: bool = False) -> Any:
        """Return a Gluon block with the trained weights. It takes what `block_inputs` returns.

        Args:
            block: One of your own, to load the weights into. By default the run's network is built anew, which
                imports any `network_factory`.
            allow_missing: Skip the layers of `block` for which the run has no weights.
        """
        from ppo_mx.algorithm import to_gluon

        if block is not None:
            to_gluon.load_weights(block, self._agent, allow_missing)
            return block
        if self._saved is None:
            return to_gluon.trained_block(self._agent.copy(with_blocks=True))
        return to_gluon.trained_block(self._saved.rebuilt_agent(device="cpu"))

    def block_inputs(self, observations: Any) -> Any:
        """Return observations as the Gluon block takes them: an NDArray, or one for each part, encoded and normalised.

        Args:
            observations: B observations as the env gives them, in a list or an array.
        """
        from ppo_mx.algorithm import to_gluon

        return to_gluon.block_inputs(self._agent, self._inputs(observations, None))

    def _next_noise_seed(self) -> int | None:
        """Return the seed of this step's noise, if the distribution holds its noise over several steps."""
        interval = self._agent.distribution.noise_interval
        if not interval:
            return None
        if self._sampled_steps % interval == 0:
            self._noise_seed = int(self._rng.integers(2**63))
        self._sampled_steps += 1
        return self._noise_seed

    def _refuse_unusable(self, observations: Arrays) -> None:
        if row_count(observations) == 0:
            raise InputError("The batch of observations is empty.")
        if self._agent.spaces.find_error(observations):
            raise InputError("An observation is NaN or infinite.")

    def _inputs(self, observations: Any, states: Any, starts: Any = None) -> Arrays:
        """Check a batch of the env's observations, and return it as the agent's inputs."""
        advice = "A policy takes a batch, so pass a single observation as [observation]"
        if operator.length_hint(observations, 1) == 0:
            raise InputError("The batch of observations is empty.")
        try:
            inputs = self._agent.spaces.observations.encode_batch(observations)
        except ObservationError as error:
            raise InputError(f"{advice}. Read as a batch, {error}.") from None
        except (TypeError, LookupError):
            raise InputError(f"{advice}. Read as a batch, this does not fit the observation space.") from None
        self._refuse_unusable(inputs)
        if self._agent.config.central_critic:  # Acting does not read it.
            inputs[GLOBAL_STATE] = self._agent.blank_inputs(row_count(inputs))[GLOBAL_STATE]
        if self.has_memory:
            inputs[STATES] = self._read_states(states, starts, row_count(inputs))
        return inputs

    def _read_states(self, states: Any, starts: Any, count: int) -> np.ndarray:
        """Return a copy of the memory's states, blank where an episode starts."""
        shape = (count, *self._agent.model.input_shapes[STATES])
        if states is None:
            states = np.zeros(shape)
        if starts is None:
            starts = np.zeros(count, bool)
        if np.shape(states) != shape or np.shape(starts) != (count,):
            raise InputError(f"For this batch, states must have the shape {shape} and starts {(count,)}.")
        copied = np.array(states, np.float32)
        copied[np.asarray(starts, bool)] = 0
        if not np.isfinite(copied).all():
            raise InputError("A state is NaN or infinite.")
        return copied

    def _encode_masks(self, masks: Any, count: int) -> np.ndarray:
        codec = self._agent.spaces.actions
        if masks is None:
            raise InputError(
                "This policy was trained with action_masks, so it has not learned to avoid illegal actions. "
                "Pass masks=."
            )
        if not codec.sizes or isinstance(masks, dict) or operator.length_hint(masks) != count:
            raise InputError(
                f"masks must be a list of one mask for each of the {count} observations, for discrete actions."
            )
        encoded = np.array([encode_mask(mask, codec) for mask in masks])
        if not codec.has_legal_action(encoded).all():
            raise InputError("A mask has no legal action.")
        return encoded
