"""From a game's name, however it is typed, to its ROM."""

import re
from typing import NamedTuple

from ale_py import roms

from ppo_mx.errors import InputError, suggest

# Loading one of these ends the process.
TWO_PLAYER_ROMS = {"combat", "joust", "maze_craze", "warlords"}
STICKY_VERSIONS = {"0", "5"}


class Game(NamedTuple):
    rom: str
    sticky_actions: float | None
    """What the id's version stands for. None if it has none."""
    frame_skip: str | None
    """What an old id stands for, if it is not the usual 4."""


def title_of(rom: str) -> str:
    return rom.title().replace("_", "")


def find_game(name: str) -> Game:
    """Accepts Breakout, breakout, ALE/Breakout-v5, BreakoutNoFrameskip-v4, MsPacman, ms_pacman and so on."""
    parts = re.fullmatch(r"(?:ale_py:)?(?:ale/)?(.*?)(noframeskip|deterministic)?(?:-v([045]))?", name.strip().lower())
    title, kind, version = parts.groups() if parts else (name, None, None)
    by_title = {title_of(rom): rom for rom in roms.get_all_rom_ids()}
    bare_title = re.sub(r"[\W_]", "", title)
    rom = next((rom for known, rom in by_title.items() if known.lower() == bare_title), None)
    if rom is None:
        raise InputError(f"env {name!r} is not an Atari game.{suggest(bare_title, by_title)}")
    if rom in TWO_PLAYER_ROMS:
        raise InputError(f"env {name!r} is a game for two players, which is not supported.")
    skip = "3" if (rom, kind) == ("space_invaders", "deterministic") else None
    skip = "2 to 4 at random" if version in ("0", "4") and not kind else skip
    return Game(rom, None if version is None else 0.25 if version in STICKY_VERSIONS else 0.0, skip)
