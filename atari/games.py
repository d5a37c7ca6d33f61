"""From a game's name, however it is typed, to its ROM."""

import re
from typing import NamedTuple

from ale_py import roms

from ppo_mx.errors import InputError, suggest

GAME_ID = re.compile(
    r"(?:ale_py:)?(?:ale/)?(?P<title>.*?)(?P<variant>noframeskip|deterministic)?(?:-v(?P<version>[045]))?", re.DOTALL
)
STICKY_ACTIONS_OF_VERSION = {"0": 0.25, "4": 0.0, "5": 0.25}
# Loading one of these ends the process.
TWO_PLAYER_ROMS = {"combat", "joust", "maze_craze", "warlords"}


class Game(NamedTuple):
    """What a game's name stands for."""

    rom: str
    sticky_actions: float | None
    """What the id's version stands for. None if it has none."""
    frame_skip: str | None
    """What an old id stands for, if it is not the usual 4."""


def title_of(rom: str) -> str:
    """Return a ROM's name as Gymnasium spells it: MsPacman for ms_pacman."""
    return rom.title().replace("_", "")


def find_game(name: str) -> Game:
    """Return the game of a name such as Breakout, ms_pacman, ALE/Breakout-v5 or BreakoutNoFrameskip-v4."""
    parts = GAME_ID.fullmatch(name.strip().lower())
    assert parts is not None  # Any text matches as a title.
    title = re.sub(r"[\W_]", "", parts["title"])
    by_title = {title_of(rom).lower(): rom for rom in roms.get_all_rom_ids()}
    if title not in by_title:
        titles = [title_of(rom) for rom in by_title.values()]
        raise InputError(f"env {name!r} is not an Atari game.{suggest(title, titles)}")
    rom = by_title[title]
    if rom in TWO_PLAYER_ROMS:
        raise InputError(f"env {name!r} is a game for two players, which is not supported.")

    frame_skip = None
    if parts["variant"] is None and parts["version"] in ("0", "4"):
        frame_skip = "2 to 4 at random"
    elif parts["variant"] == "deterministic" and rom == "space_invaders":
        frame_skip = "3"
    return Game(rom, STICKY_ACTIONS_OF_VERSION.get(parts["version"]), frame_skip)
