"""The settings that Atari adds."""

from dataclasses import dataclass
from typing import Any, Literal

from atari.games import find_game, title_of
from atari.scores import reference_scores
from ppo_mx import Config, InputError
from ppo_mx.config.setting_types import Count, CountOrZero, Factory, Fraction, Margins
from ppo_mx.envs.open import evaluates_natively

SCREEN_HEIGHT, SCREEN_WIDTH = 210, 160
MAX_FRAME_STACK, MAX_GAMES = 256, 1024
RULES = (
    *("full_action_space", "sticky_actions", "noop_max", "frame_skip", "max_frames"),
    *("fire_on_reset", "fire_first_action", "fresh_start_on_life_loss"),
)
PREPROCESSING = (
    *(*RULES, "mode", "difficulty"),
    *("max_pool", "grayscale", "frame_height", "frame_width", "crop", "frame_stack"),
)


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
    """An evaluation game is cut at this many steps, unless max_frames cuts it first."""

    backend: Literal["native", "wrappers"] = "native"
    """Play on ale-py's C++ vector env, or on atari/wrappers.py, which you can edit."""
    full_action_space: bool = False
    """Offer all 18 actions, and not only those that do something in this game."""
    mode: CountOrZero | None = None
    """The game's variant. ale-py's vector env cannot set one, so it is played on the wrappers."""
    difficulty: CountOrZero | None = None
    """The console's difficulty switches. These too need the wrappers."""
    noop_max: CountOrZero = 30
    """A game begins after a random number of idle frames, fewer than this."""
    fire_on_reset: bool = True
    """Press FIRE at the start of a game."""
    fire_first_action: bool = True
    """With fire_on_reset and sticky actions, which may swallow that press, a game's first action is FIRE too."""
    frame_skip: Count = 4
    """Frames for which an action is held."""
    max_pool: bool = True
    """Observe the pixel-wise maximum of the last two frames, as sprites flicker."""
    grayscale: bool = True
    """Observe grey frames. Otherwise each frame adds three channels."""
    frame_height: Count = 84
    """The height to which the screen is resized."""
    frame_width: Count = 84
    """The width to which the screen is resized."""
    crop: Margins = (0, 0, 0, 0)
    """Pixels to drop after resizing: top, bottom, left, right."""
    frame_stack: Count = 4
    """Frames in an observation."""
    clip_rewards: bool = True
    """The learner sees only each reward's sign. Scores stay raw."""
    root_rewards: bool = False
    """Without clip_rewards, the learner sees each reward's signed square root."""
    terminal_on_life_loss: bool = True
    """The learner sees a lost life as an episode's end. The game goes on."""
    fresh_start_on_life_loss: bool = False
    """Begin each life as a game begins: older frames are blank, and with fire_on_reset the first action is FIRE."""
    max_frames: Count = 108_000
    """A game is cut at this many frames."""
    sticky_actions: Fraction | None = None
    """The chance that a frame repeats the last action. None means 0.25 for a -v5 or -v0 id, and otherwise 0."""

    def _validated(self) -> "AtariConfig":
        super()._validated()
        game = find_game(self.env)
        if game.frame_skip not in (None, str(self.frame_skip)):
            title = title_of(game.rom)
            raise InputError(
                f"env {self.env} stands for a frame skip of {game.frame_skip}, and frame_skip is {self.frame_skip}. "
                f"Use ALE/{title}-v5 for sticky actions, or {title} for none."
            )
        if self.env_factory is None:
            raise InputError("env_factory cannot be none for Atari: the Atari settings would be ignored.")
        if self.frame_height > SCREEN_HEIGHT or self.frame_width > SCREEN_WIDTH:
            raise InputError(
                f"frame_height and frame_width cannot exceed the screen's {SCREEN_HEIGHT} and {SCREEN_WIDTH}."
            )
        if sum(self.crop[:2]) >= self.frame_height or sum(self.crop[2:]) >= self.frame_width:
            raise InputError(f"crop {self.crop} leaves nothing of a {self.frame_height}x{self.frame_width} frame.")
        if self.frame_stack > MAX_FRAME_STACK or self.num_envs > MAX_GAMES:
            raise InputError(f"On Atari the limits are a frame_stack of {MAX_FRAME_STACK} and {MAX_GAMES:,} num_envs.")
        if self.root_rewards and self.clip_rewards:
            raise InputError("root_rewards would do nothing to clipped rewards. Set --clip-rewards false.")
        if max(self.max_frames, self.noop_max, self.frame_skip) >= 2**31 - 1:
            raise InputError("max_frames, noop_max and frame_skip must fit the emulator's 32-bit counters.")
        return self if self.sticky_actions is not None else self.replace(sticky_actions=game.sticky_actions or 0.0)

    def _changed(self, **settings: Any) -> "AtariConfig":
        """A new id's version decides the sticky actions, unless they have been chosen apart from the old id."""
        changed = super()._changed(**settings)
        if changed.env == self.env or "sticky_actions" in settings or self.env_factory != AtariConfig.env_factory:
            return changed
        stated, implied = find_game(changed.env).sticky_actions, find_game(self.env).sticky_actions or 0.0
        return (
            changed.replace(sticky_actions=stated) if stated is not None and self.sticky_actions == implied else changed
        )

    def _env_name(self, built: str) -> str:
        return title_of(find_game(self.env).rom) if built == "Emulator" else built

    def _env_details(self) -> str:
        backend = "ale-py's vector env" if evaluates_natively(self) else "atari/wrappers.py"
        backend = backend if self.env_factory == AtariConfig.env_factory else "your env_factory"
        return f" (frame skip {self.frame_skip}, sticky actions {self.sticky_actions:g}, {backend})"

    @property
    def _fires_again(self) -> bool:
        return self.fire_first_action and bool(self.sticky_actions)

    def _has_pausable_envs(self) -> bool:
        return self.backend == "native" and self.mode is None and self.difficulty is None

    def _protocol(self) -> list[str]:
        return [*super()._protocol(), *RULES, "backend"]

    def _preprocessing(self) -> dict[str, Any]:
        settled = self._validated()
        return {"rom": find_game(self.env).rom, **{name: getattr(settled, name) for name in PREPROCESSING}}

    def _benchmark_task(self) -> tuple[str, tuple[float, float] | None] | None:
        title = title_of(find_game(self.env).rom)
        return title, reference_scores().get(title)
