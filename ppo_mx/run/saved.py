"""An agent as a policy file holds it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppo_mx.algorithm.agent import Agent
from ppo_mx.config.experiment import Recipe
from ppo_mx.envs.spaces import Spaces
from ppo_mx.run_folder import archive
from ppo_mx.run_folder.folder import MODULES, PathLike, RunFolder


@dataclass(frozen=True)
class SavedAgent:
    agent: Agent
    recipe: Recipe
    step: int


def policy_tree(agent: Agent, settings: dict[str, Any], step: int, reached_target: bool) -> dict[str, Any]:
    described = {
        "step": step,
        "reached_target": reached_target,
        "config": settings,
        "spaces": agent.spaces.state(),
    }
    return described | agent.state()


def load_agent(source: PathLike, checkpoint: str = "latest", **settings: Any) -> SavedAgent:
    """From a run folder or a policy file, on the CPU in float32, whatever it was trained on."""
    path = Path(source).expanduser()
    if path.is_file() and path.suffix == ".safetensors":
        tree = archive.read(path)
        if "config" not in tree:
            raise archive.DamagedFile(f"{path} is not a policy file.")
        recipe = Recipe.from_data(tree["config"], path.absolute().parent.parent.parent / MODULES)
    else:
        folder = RunFolder(path)
        tree, recipe = folder.read_policy(checkpoint), folder.read_recipe()
    recipe = recipe.replace(**{"device": "cpu", **settings})
    agent = Agent(recipe.config, Spaces.from_state(tree["spaces"], recipe.config))
    agent.restore(tree)
    return SavedAgent(agent, recipe, tree["step"])
