"""The options of the commands that load a policy."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from tyro.conf import Positional, UseAppendAction, arg

from ppo_mx.cli.flags import Number, split_assignment
from ppo_mx.errors import InputError

if TYPE_CHECKING:
    from ppo_mx.run.saved import SavedAgent


@dataclass(frozen=True)
class PolicyOptions:
    run: Positional[Path]
    """A run folder, or one policy.safetensors."""
    checkpoint: Literal["latest", "best"] = "latest"
    """The latest weights, or those that scored best in the run's own evaluations."""


@dataclass(frozen=True)
class PlayOptions(PolicyOptions):
    episodes: Number = None
    """How many to play. By default the run's eval_episodes."""
    seed: Number = None
    """Picks the episodes and the sampled actions. By default the run's seed."""
    deterministic: bool = False
    """Take the most likely action. The run's eval_deterministic decides by default."""
    sampled: bool = False
    """Sample actions from the policy."""
    max_steps: Number = None
    """Cut an episode here. By default the run's eval_max_steps."""
    set: Annotated[UseAppendAction[tuple[str, ...]], arg(metavar="NAME=VALUE")] = ()
    """Change a setting for this command only, as in sticky_actions=0.25. May be repeated."""
    current_code: bool = False
    """Use your files as they are now, and not the run's copies."""

    def load(self) -> "SavedAgent":
        from ppo_mx.run.saved import load_agent

        return load_agent(self.run, self.checkpoint, self.current_code)

    def changes(self) -> dict[str, Any]:
        if self.deterministic and self.sampled:
            raise InputError("Choose one of --deterministic and --sampled.")
        deterministic = self.deterministic if self.deterministic or self.sampled else None
        chosen = {
            "eval_episodes": self.episodes,
            "seed": self.seed,
            "eval_deterministic": deterministic,
            "eval_max_steps": self.max_steps,
        }
        settings: dict[str, str] = {}
        for name, value in (split_assignment(text, "--set") for text in self.set):
            settings[name] = f"{settings[name]},{value}" if name == "env_kwargs" and name in settings else value
        return settings | {name: value for name, value in chosen.items() if value is not None}
