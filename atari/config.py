"""The settings that Atari adds, and what ppo_mx needs to know about the games."""

# ruff: noqa: RUF009  (`setting` returns a dataclass field)

import csv
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from atari.games import find_game, title_of
from atari.protocols import ATARI_3_VAL, ATARI_5, ATARI_26, RULES, ProtocolName, matching_protocol, rules_of
from ppo_mx import Config, InputError
from ppo_mx.config.metadata import having, setting
from ppo_mx.config.setting_types import Count, CountOrZero, Factory, Fraction, Margins, field_types, read_setting
from ppo_mx.config.settings import ConfigT, Suite
from ppo_mx.envs.open import evaluates_natively

SCREEN_HEIGHT = 210
SCREEN_WIDTH = 160
MAX_FRAME_STACK = 256
MAX_GAMES = 1024
MAX_COUNTER = 2**31 - 2  # The emulator counts in 32 bits.
NOT_PREPROCESSING = ("protocol", "backend", "clip_rewards", "root_rewards", "terminal_on_life_loss")
"""The Atari settings that change nothing that a policy sees."""


@dataclass(frozen=True, kw_only=True)
class AtariConfig(Config):
    """The settings of a run on Atari. A step is one agent decision, summed over envs."""

    # Atari
    env: str = "Breakout"
    """A game, such as Breakout, ms_pacman or ALE/Qbert-v5."""
    env_factory: Factory | None = "atari:make_env"
    """A function or class that builds one env, as module:attribute."""
    eval_deterministic: bool = False
    """Evaluate with the most likely action, not a sampled one."""
    eval_max_steps: Count = 108_000
    """Truncate an evaluation game at this many steps, unless max_frames ends it first."""

    protocol: ProtocolName | None = setting(None, role="protocol")
    """Use this published protocol's rules for playing and scoring. If you also change one of its rules, the run no
    longer carries the protocol's name."""
    backend: Literal["native", "wrappers"] = setting("native", role="protocol")
    """Play on ale-py's C++ vector env, or on atari/wrappers.py, which you can edit."""
    full_action_space: bool = setting(False, role="protocol")
    """Offer all 18 actions, and not only those that do something in this game."""
    mode: CountOrZero | None = setting(None, role="task")
    """The game's variant. ale-py's vector env cannot set one, so setting it selects the wrappers backend."""
    difficulty: CountOrZero | None = setting(None, role="task")
    """The console's difficulty switches. Setting them also selects the wrappers backend."""
    noop_max: CountOrZero = setting(30, role="protocol", limit=MAX_COUNTER)
    """A game begins after a random number of no-op frames, fewer than this."""
    fire_on_reset: bool = setting(True, role="protocol")
    """Press FIRE at the start of a game."""
    fire_first_action: bool = setting(True, role="protocol", needs=[having("fire_on_reset"), having("sticky_actions")])
    """With fire_on_reset and sticky actions, a game's first action is FIRE too, in case the reset's press is lost."""
    frame_skip: Count = setting(4, role="protocol", limit=MAX_COUNTER)
    """The number of frames for which each action is repeated."""
    max_pool: bool = True
    """Observe the pixel-wise maximum of the last two frames, as sprites flicker."""
    grayscale: bool = True
    """Observe greyscale frames. Otherwise each frame adds three channels."""
    frame_height: Count = 84
    """The height to which the screen is resized."""
    frame_width: Count = 84
    """The width to which the screen is resized."""
    crop: Margins = (0, 0, 0, 0)
    """Pixels to drop after resizing: top, bottom, left, right."""
    frame_stack: Count = 4
    """The number of frames stacked in an observation."""
    clip_rewards: bool = True
    """The learner sees only each reward's sign. Scores stay raw."""
    root_rewards: bool = False
    """Without clip_rewards, the learner sees each reward's signed square root."""
    terminal_on_life_loss: bool = True
    """The learner sees a lost life as an episode's end. The game itself continues."""
    fresh_start_on_life_loss: bool = setting(False, role="protocol")
    """Begin each life as a game begins: older frames are blank, and with fire_on_reset the first action is FIRE."""
    max_frames: Count = setting(108_000, role="protocol", limit=MAX_COUNTER)
    """Truncate a game at this many frames."""
    sticky_actions: Fraction | None = setting(None, role="protocol")
    """The probability that a frame repeats the last action. None means 0.25 for a -v5 or -v0 id, and otherwise 0."""

    def __new__(cls: type[ConfigT], **settings: Any) -> ConfigT:
        config = super().__new__(cls, **settings)  # type: ignore[misc]
        given = RULES.keys() & settings.keys()
        if given:  # __post_init__ could not tell them from defaults.
            vars(config)["_given_rules"] = given
        return config

    def __post_init__(self) -> None:
        """Take the protocol's rules where none were given. Then let `protocol` say which one the rules really are."""
        super().__post_init__()
        given = vars(self).pop("_given_rules", set())
        if self.protocol is not None:
            for name, value in rules_of(self.protocol).items():
                if name not in given:
                    object.__setattr__(self, name, value)
            if given == RULES.keys() and matching_protocol(self) != self.protocol:
                raise InputError(
                    f"Every rule of protocol {self.protocol} was also given explicitly, and some values differ from "
                    "the protocol's. Change a config with config.replace(...), or set protocol to none."
                )
        object.__setattr__(self, "protocol", matching_protocol(self))

    def replace(self: ConfigT, **settings: Any) -> ConfigT:
        """Return a copy with these `settings` changed. A `protocol` sets those of its rules that are not among them."""
        protocol = read_setting("protocol", ProtocolName | None, settings.get("protocol"))
        if protocol is not None:
            settings = rules_of(protocol) | settings
        return Config.replace(self, **settings | {"protocol": None})

    def _validated(self) -> "AtariConfig":
        super()._validated()
        game = find_game(self.env)
        if game.frame_skip not in (None, str(self.frame_skip)):
            title = title_of(game.rom)
            raise InputError(
                f"env {self.env} implies a frame skip of {game.frame_skip}, but frame_skip is {self.frame_skip}. "
                f"Use ALE/{title}-v5 for sticky actions, or {title} for none."
            )
        if self.env_factory is None:
            raise InputError("env_factory cannot be none for Atari: the Atari settings would be ignored.")
        if self.frame_height > SCREEN_HEIGHT or self.frame_width > SCREEN_WIDTH:
            raise InputError(
                f"frame_height and frame_width cannot exceed the screen's {SCREEN_HEIGHT} and {SCREEN_WIDTH}."
            )
        top, bottom, left, right = self.crop
        if top + bottom >= self.frame_height or left + right >= self.frame_width:
            raise InputError(f"crop {self.crop} leaves nothing of a {self.frame_height}x{self.frame_width} frame.")
        if self.frame_stack > MAX_FRAME_STACK or self.num_envs > MAX_GAMES:
            raise InputError(
                f"On Atari, frame_stack can be at most {MAX_FRAME_STACK} and num_envs at most {MAX_GAMES:,}."
            )
        if self.root_rewards and self.clip_rewards:
            raise InputError("root_rewards would do nothing to clipped rewards. Set --clip-rewards false.")
        if self.sticky_actions is None:
            return self.replace(sticky_actions=game.sticky_actions or 0.0)
        return self

    def _changed(self, **settings: Any) -> "AtariConfig":
        """Let a new id's version decide the sticky actions, unless they were chosen apart from the old id."""
        changed = super()._changed(**settings)
        are_chosen = "sticky_actions" in settings or "protocol" in settings or self.protocol is not None
        if changed.env == self.env or are_chosen or self.env_factory != AtariConfig.env_factory:
            return changed
        of_new_id = find_game(changed.env).sticky_actions
        of_old_id = find_game(self.env).sticky_actions or 0.0
        if of_new_id is not None and self.sticky_actions == of_old_id:
            return changed.replace(sticky_actions=of_new_id)
        return changed

    @property
    def _suite(self) -> "AtariSuite":
        return AtariSuite(self)

    @property
    def _fires_again(self) -> bool:
        """Whether a game's first action is FIRE, since sticky actions may have swallowed the press at its start."""
        return self.fire_first_action and bool(self.sticky_actions)


class AtariSuite(Suite):
    """The Atari games, as ppo_mx sees them."""

    name = "atari"
    package = "ale_py"
    source_folder = Path(__file__).parent
    config: AtariConfig

    def env_name(self, built: str) -> str:
        if built == "Emulator":
            return self._title()
        return built

    def env_details(self) -> str:
        config = self.config
        if config.env_factory != AtariConfig.env_factory:
            backend = "your env_factory"
        elif evaluates_natively(config):
            backend = "ale-py's vector env"
        else:
            backend = "atari/wrappers.py"
        details = f"frame skip {config.frame_skip}, sticky actions {config.sticky_actions:g}, {backend}"
        if self.protocol_name():
            details = f"protocol {self.protocol_name()}, {details}"
        return f" ({details})"

    def protocol_name(self) -> str | None:
        config = self.config
        if config.env_wrappers or config.env_factory != AtariConfig.env_factory:  # That code may play by any rules.
            return None
        return config.protocol

    def env_sets(self) -> dict[str, tuple[str, ...]]:
        return {
            "atari-3-val": ATARI_3_VAL,
            "atari-5": ATARI_5,
            "atari-26": ATARI_26,
            "atari-57": tuple(reference_scores()),
        }

    def has_pausable_envs(self) -> bool:
        config = self.config
        return config.backend == "native" and config.mode is None and config.difficulty is None

    def preprocessing(self) -> dict[str, Any]:
        config = self.config._validated()
        preprocessing = {"rom": find_game(config.env).rom}
        for name in field_types(AtariConfig):
            if name not in field_types(Config) and name not in NOT_PREPROCESSING:
                preprocessing[name] = getattr(config, name)
        return preprocessing

    def benchmark_task(self) -> tuple[str, tuple[float, float] | None]:
        title = self._title()
        return title, reference_scores().get(title)

    def _title(self) -> str:
        return title_of(find_game(self.config.env).rom)


@functools.cache
def reference_scores() -> dict[str, tuple[float, float]]:
    """Return the scores of random play and of a human on each of the 57 games.

    They are those of Wang et al. 2016 (arXiv:1511.06581), with no-op starts, as DeepMind's dqn_zoo lists them.
    """
    with Path(__file__).with_name("scores.csv").open(encoding="utf-8") as file:
        return {row["game"]: (float(row["random"]), float(row["human"])) for row in csv.DictReader(file)}
