"""The `init_from` setting: a new run begins with the actions and the values of a saved policy, or is refused."""

from typing import Any

from ppo_mx.algorithm import checks
from ppo_mx.algorithm.agent import Agent, holds_graphs
from ppo_mx.arrays import OBSERVATIONS, grouped
from ppo_mx.config import Config
from ppo_mx.config.experiment import Experiment, base_config, refuse_changes, with_defaults
from ppo_mx.config.metadata import action_settings
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError, say
from ppo_mx.run.saved import read_policy


def read_initial_policy(experiment: Experiment, spaces: Spaces) -> tuple[dict[str, Any], Spaces]:
    """Return the policy of `init_from`, and the new run's spaces in the order that its weights expect."""
    source = experiment.config.init_from or ""
    policy = read_policy(source, "latest").policy
    trained = with_defaults(policy["config"])
    ignored = experiment.ignored_settings()
    kept = [name for name in action_settings(Config) if name not in ignored]
    kept.append("scale_rewards")  # It sets the value's units.
    if trained["state_dependent_std"]:
        kept.append("initial_log_std")  # It is added to the network's output.
    refuse_changes(kept, trained, with_defaults(experiment.to_data()), "With init_from, the new run")

    theirs = Spaces.from_state(policy["spaces"], base_config(trained))
    arranged = spaces.arranged_like(theirs, experiment.config)
    if arranged is None:
        raise InputError(
            f"init_from {source} has the spaces {theirs.observations.space} and {theirs.actions.space}, "
            f"but the new run has {spaces.observations.space} and {spaces.actions.space}. The parts' names, "
            "shapes and layouts must agree, and so must the actions' bounds."
        )
    return policy, arranged


def take_initial_policy(agent: Agent, policy: dict[str, Any]) -> None:
    """Give the agent the policy's weights and statistics. What only the agent has stays as it was drawn."""
    source = agent.config.init_from
    state = agent.state()
    weights = state["weights"] | policy["weights"]
    agent.restore(state | policy | {"weights": weights})

    new_weights = [name for name in state["weights"] if name not in policy["weights"]]
    changed = " and ".join(_changed_results(agent, policy))
    if changed and not new_weights:
        raise InputError(
            f"With the weights of init_from {source}, the new run's network gives different {changed} from the "
            "original network. Give it the same network_factory and network settings."
        )
    if changed:
        say(
            f"{source} has no {', '.join(new_weights)}. "
            f"Those weights are new, so the run begins with different {changed}."
        )
    elif new_weights:
        say(f"{source} has no {', '.join(new_weights)}. Those weights are new.")


def _changed_results(agent: Agent, policy: dict[str, Any]) -> list[str]:
    """Return which of "outputs" and "values" the agent gives differently from the policy, if that holds its graph."""
    config = base_config(policy["config"]).replace(device="cpu", eager=False)
    if not holds_graphs(policy, config):
        return []
    original = Agent.of_policy(config, Spaces.from_state(policy["spaces"], config), policy)
    observations = grouped(agent.example_inputs(checks.SAMPLES), OBSERVATIONS)
    if original.spaces.observations.leading_axes(observations) is None:  # The new env's images have another type.
        return []
    before = original.predict(observations)
    now = agent.predict(observations)
    names = ["outputs"]
    if "values" in before and "values" in now and config.baseline == agent.config.baseline:
        names.append("values")
    return [name for name in names if not checks.agree(before[name], now[name])]
