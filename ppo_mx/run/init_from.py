"""Starting a run from the weights of another."""

from ppo_mx.algorithm.agent import Agent
from ppo_mx.config.changes import SHAPES_THE_ACTIONS, refuse_changes
from ppo_mx.config.experiment import Experiment, base_config, with_defaults
from ppo_mx.envs.spaces import Spaces
from ppo_mx.errors import InputError
from ppo_mx.messages import say
from ppo_mx.run.saved import read_policy
from ppo_mx.run_folder import archive


class Source:
    def __init__(self, experiment: Experiment, spaces: Spaces) -> None:
        self._name = experiment.config.init_from or ""
        self._policy, _, file, _ = read_policy(self._name, "latest")
        self.checksum = archive.stated_checksum(file)
        trained, now = with_defaults(self._policy["config"]), with_defaults(experiment.to_data())
        refuse_changes(SHAPES_THE_ACTIONS, trained, now, "With init_from, the new run")
        theirs = Spaces.from_state(self._policy["spaces"], base_config(trained))
        if (arranged := spaces.arranged_like(theirs, experiment.config)) is None:
            raise InputError(
                f"init_from {self._name} has the spaces {theirs.observations.space} and {theirs.actions.space}, "
                f"but the new run has {spaces.observations.space} and {spaces.actions.space}. The parts' names, "
                "shapes and layouts must agree, and so must the actions' bounds."
            )
        self.spaces = arranged
        """The new run's, in the order that the weights expect."""

    def copy_to(self, agent: Agent) -> None:
        """What only the new agent has stays as it was drawn."""
        state, policy = agent.state(), self._policy
        agent.restore(state | policy | {"weights": state["weights"] | policy["weights"]})
        if fresh := [name for name in state["weights"] if name not in policy["weights"]]:
            say(f"{self._name} has no {', '.join(fresh)}. Those weights are new.")
