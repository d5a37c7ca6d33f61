"""What the learner is told about a step, by either back end."""

from typing import Any

import numpy as np


def lost_life(lives_before: Any, lives: Any, game_over: Any) -> Any:
    """Whether a life ended and the game goes on, for one env or for arrays of them."""
    # Some games show no lives for a few frames before they end, and that is one death, not two.
    return (lives < lives_before) & (lives > 0) & np.logical_not(game_over)


def learner_signals(
    reward: Any, life_lost: Any, clip_rewards: bool, terminal_on_life_loss: bool, root_rewards: bool = False
) -> dict[str, Any]:
    """The `info` entries that ppo_mx trains on, for one env or for arrays of them."""
    signals = {}
    if clip_rewards:
        signals["learner_reward"] = np.sign(reward)
    elif root_rewards:
        signals["learner_reward"] = np.sign(reward) * np.sqrt(np.abs(reward, dtype=float))
    if terminal_on_life_loss:
        signals["learner_terminated"] = life_lost
    return signals
