"""Small envs whose values and best actions are known. Each is registered as toy_envs:<Class>-v0."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Toy(gym.Env):
    """A subclass gives `observe` and `pay`. An episode terminates after `length` steps."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = spaces.Discrete(2)
    length = 1

    def __init_subclass__(cls):
        gym.registry.pop(f"{cls.__name__}-v0", None)
        gym.register(f"{cls.__name__}-v0", entry_point=cls)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue = 0, int(self.np_random.integers(2))
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        reward = self.pay(action)
        self.time += 1
        return self.observe(), reward, self.time == self.length, False, {}

    def observe(self):
        return np.array([self.time], np.float32)

    def pay(self, action):
        return 1.0


class Counter(Toy):
    length = 4


class Chain(Toy):
    length = 3


class Endless(Toy):
    length = None


class ReusedArray(Counter):
    def __init__(self):
        self.array = np.zeros(1, np.float32)

    def observe(self):
        self.array[0] = self.time
        return self.array


class ShortOrLong(Toy):
    @property
    def length(self):
        return 20 if self.cue else 1


class Cue(Toy):
    """Pays 1 for repeating the cue."""

    def observe(self):
        return np.array([self.cue], np.float32)

    def pay(self, action):
        return float(action == self.cue)


class FarCue(Cue):
    """In awkward units."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def observe(self):
        return np.array([1000.0 + self.cue])

    def pay(self, action):
        return 500 * super().pay(action)


class Spot(Cue):
    """The cue is the side of the image on which a square lies."""

    observation_space = spaces.Box(0, 255, (1, 36, 36), np.uint8)

    def observe(self):
        image = np.zeros(self.observation_space.shape, np.uint8)
        image[:, 8:16, 8 + 12 * self.cue : 16 + 12 * self.cue] = 255
        return image


class Patience(Toy):
    """Action 0 pays 0.3 now. Action 1 pays 1 a step later."""

    length = 2

    def pay(self, action):
        if self.time == 0:
            self.waited = action == 1
            return 0.0 if self.waited else 0.3
        return float(self.waited)


class Offset(Toy):
    observation_space = spaces.Discrete(3, start=-1)
    action_space = spaces.Discrete(3, start=-1)

    def observe(self):
        self.shown = int(self.np_random.integers(-1, 2))
        return self.shown

    def pay(self, action):
        return float(action == -self.shown)


class Target(Toy):
    """The best action is 3 + cue, within bounds of 2 and 6."""

    action_space = spaces.Box(2, 6, (1,), np.float32)
    observe = Cue.observe

    def pay(self, action):
        return -(float(action[0] - 3 - self.cue) ** 2)


class Faulty(Counter):
    """Its 40th step goes wrong in the way that the variable FAULT names."""

    steps = 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += 1
        fault = os.environ.get("FAULT") if self.steps == 40 else None
        if fault == "raise":
            raise KeyError("the lab is on fire")
        if fault == "exit":
            os._exit(7)
        if fault == "hang":
            Path(os.environ["HANG_MARKER"]).touch()
            time.sleep(600)
        observation = {"observation": observation + np.inf, "shape": np.zeros(2)}.get(fault, observation)
        return observation, np.nan if fault == "reward" else reward, *rest


class Unseeded(Endless):
    def observe(self):
        return np.random.default_rng().random(1, np.float32)


class Configurable(Toy):
    """Random observations, in the spaces that a test puts on the class."""

    length = 5

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample()


class Recall(Toy):
    """It shows the cue at first, and pays for repeating it two steps later."""

    length = 3

    def observe(self):
        return np.array([2 * self.cue - 1 if self.time == 0 else 0], np.float32)

    def pay(self, action):
        return float(self.time == 2 and action == self.cue)


class Everything(Toy):
    """Memory, masks, an image among parts, and mixed actions. The best play scores 1.

    The first image shows which of two choices will pay at the end. A third would pay more, but is illegal.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = spaces.Dict(
        view=spaces.Box(0, 255, (5, 5, 3), np.uint8), more=spaces.Tuple([spaces.Discrete(4), spaces.Text(4)])
    )
    action_space = spaces.Dict(choice=spaces.Discrete(3), force=spaces.Box(-1, 1, (1,), np.float32))
    length = 3

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def observe(self):
        view = np.zeros((5, 5, 3), np.uint8)
        view[2, 1 + 2 * self.cue] = 3 * (self.time == 0)
        return {"view": view, "more": (self.time, "text")}

    def action_masks(self):
        return {"choice": np.array([1, 1, 0] if self.time == 2 else [0, 1, 1]), "force": None}

    def pay(self, action):
        assert self.action_masks()["choice"][action["choice"]], "an illegal action"
        return float(self.time == 2) * (float(action["choice"] == self.cue) - float(action["force"][0] - 0.5) ** 2)

    def render(self):
        return np.full((16, 16, 3), 60 * self.time, np.uint8)


class Dial(Counter):
    """It pays the dial's setting at the episode's start."""

    dial = 1

    def reset(self, **options):
        self.paid = self.dial
        return super().reset(**options)

    def step(self, action):
        observation, _, *flags, _ = super().step(action)
        assert self.dial == self.paid
        return observation, self.paid, *flags, {"pair": [self.time, 7], **({"last": 1} if flags[0] else {})}


class Timed(Endless):
    """A time limit cuts it after three steps. Only the action time % 2 is legal, and in the end none is."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    render_mode = "rgb_array"

    def step(self, action):
        assert self.action_masks()[action]
        return *super().step(action)[:3], self.time == 3, {"time": self.time}

    def action_masks(self):
        return np.array([self.time in (0, 2), self.time == 1])

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


def vector_of_timed(num_envs, mode):
    return gym.vector.SyncVectorEnv([Timed] * num_envs, autoreset_mode=mode)


class CountBonus(gym.Wrapper):
    """It remembers across episodes."""

    def __init__(self, env):
        super().__init__(env)
        self.counts = {}

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        key = int(action), round(float(observation[0]), 1)
        self.counts[key] = self.counts.get(key, 0) + 1
        return observation, reward + 1 / self.counts[key], *rest


class SavedCountBonus(CountBonus):
    def state_dict(self):
        return self.counts

    def load_state_dict(self, state):
        self.counts = state
