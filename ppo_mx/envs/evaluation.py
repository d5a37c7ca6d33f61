"""Scoring a policy on whole episodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ppo_mx.algorithm.collector import Decide
from ppo_mx.envs.interface import Envs, Step
from ppo_mx.errors import RunError


@dataclass(frozen=True)
class Evaluation:
    returns: list[float]
    lengths: list[int]
    capped: int
    """Episodes that a time limit cut short: the env's own, or `eval_max_steps`."""

    @classmethod
    def of(cls, last_steps: Sequence[Step]) -> "Evaluation":
        returns, lengths = [step.score for step in last_steps], [step.length for step in last_steps]
        return cls(returns, lengths, sum(step.capped for step in last_steps))

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    def summary(self) -> dict[str, float | None]:
        count = len(self.returns)
        return {
            "mean_return": self.mean_return,
            "standard_error": float(np.std(self.returns, ddof=1) / math.sqrt(count)) if count > 1 else None,
            "mean_length": float(np.mean(self.lengths)),
            "episodes": count,
            "capped": self.capped,
        }

    def __str__(self) -> str:
        summary = self.summary()
        spread = "" if summary["standard_error"] is None else f" +- {summary['standard_error']:.2f}"
        capped = f", {self.capped} capped by a time limit" if self.capped else ""
        return f"mean return {self.mean_return:.2f}{spread} over {len(self.returns)} episodes{capped}"


def play_episodes(envs: Envs, decide: Decide, quotas: Sequence[int]) -> list[Step]:
    """The last step of each episode. Every env plays its quota, so short episodes are not favoured."""
    observations = np.stack(envs.reset())
    played: list[list[Step]] = [[] for _ in quotas]
    while active := [env for env, quota in enumerate(quotas) if len(played[env]) < quota]:
        actions = envs.spaces.actions.decode(decide(observations[active]).actions)
        for env, step in zip(active, envs.step(actions, active), strict=True):
            if not (math.isfinite(step.score) and np.isfinite(step.observation).all()):
                raise RunError(
                    f"Evaluation env {envs.indices[env]} gave a NaN or infinite reward or observation "
                    f"at step {step.length} of its episode."
                )
            observations[env] = step.observation
            if step.final_observation is not None:
                played[env].append(step)
    return [step for steps in played for step in steps]
