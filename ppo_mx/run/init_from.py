"""Starting a run from the weights of another."""

from collections.abc import Mapping
from typing import Any

from ppo_mx.algorithm.agent import Agent
from ppo_mx.config.changes import SHAPES_THE_ACTIONS, refuse_changes
from ppo_mx.config.experiment import with_defaults
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError
from ppo_mx.messages import say
from ppo_mx.run.saved import read_policy


def start_from(source: str, agent: Agent, settings: Mapping[str, Any]) -> None:
    """Take another run's weights and statistics. What only the new agent has stays as it was drawn."""
    policy, _, _ = read_policy(source, "latest")
    refuse_changes(
        SHAPES_THE_ACTIONS, with_defaults(policy["config"]), with_defaults(settings), "With init_from, the new run"
    )
    theirs, ours = Spaces.from_state(policy["spaces"], agent.config), agent.spaces
    if (theirs.observations.shapes, theirs.actions.sizes) != (ours.observations.shapes, ours.actions.sizes):
        raise InputError(
            f"init_from {source} has the spaces {theirs.observations.space} and {theirs.actions.space}, "
            f"but the new run has {ours.observations.space} and {ours.actions.space}."
        )
    state = agent.state()
    agent.restore(state | policy | {"weights": state["weights"] | policy["weights"]})
    if fresh := [name for name in state["weights"] if name not in policy["weights"]]:
        say(f"{source} has no {', '.join(fresh)}. Those weights are new.")
