"""A small PettingZoo env whose best play is known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Relay(ParallelEnv):
    """`early` plays steps 0 and 1, and terminates. `late` joins for steps 1 to 3, and is cut by a time limit.

    An agent sees its cue at its first step. Each is paid 1 for repeating it at its last, so the best score is 1.
    The third action is illegal. `never` does not appear.
    """

    metadata = {"name": "relay", "render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    possible_agents = ("early", "late", "never")
    SPANS = (("early", 0, 2), ("late", 1, 4))

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Box(-9, 9, (2,), np.float32), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed) if seed is not None else self.rng
        self.time, self.cues = 0, dict(zip(self.possible_agents, self.rng.integers(2, size=3), strict=True))
        return self.observe(), {}

    def observe(self):
        self.agents = [agent for agent, first, end in self.SPANS if first <= self.time < end]
        return {
            agent: {
                "observation": np.float32([(2 * self.cues[agent] - 1) * (self.time == first), self.time]),
                "action_mask": np.int8([1, 1, 0]),
            }
            for agent, first, end in self.SPANS
            if first <= self.time <= end
        }

    def step(self, actions):
        assert (list(actions), 2 in actions.values()) == (self.agents, False)
        self.time += 1
        over = {agent: self.time == end for agent, _, end in self.SPANS if agent in actions}
        rewards = {agent: float(over[agent] and actions[agent] == self.cues[agent]) for agent in actions}
        flags = ({agent: is_over and agent == name for agent, is_over in over.items()} for name in ("early", "late"))
        return self.observe(), rewards, *flags, {agent: {"time": self.time} for agent in actions}

    def render(self):
        return np.full((16, 16, 3), 50 * self.time, np.uint8)


class RelayWithState(Relay):
    def state(self):
        return np.float32([self.cues["early"], self.cues["late"], self.time])
