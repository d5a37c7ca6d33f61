# SHIM: the whole file.
from typing import Any

from ppo_mx.algorithm.collector import plan_envs  # noqa
from ppo_mx.algorithm.ppo import PPO

whole_state = PPO.merge_states


class Trainer:
    def __init__(self, ppo: PPO) -> None:
        self.ppo, self.agent, self.episodes = ppo, ppo.agent, ppo.episode_log
        self.state, self.restore = ppo.state, ppo.restore

    def iterate(self) -> Any:
        return self.ppo.iterate()

    def unsaved_state(self) -> list[str]:
        return []
