"""The rules by which papers play and score the games, and their sets of games. docs/atari.md has the sources."""

from typing import Any, Literal, get_args

ProtocolName = Literal["dopamine", "machado", "baselines", "atari-100k"]

RULES: dict[str, tuple[Any, ...]] = {
    # Each setting's value under dopamine, machado, baselines and atari-100k.
    "sticky_actions": (0.25, 0.25, 0.0, 0.0),
    "full_action_space": (False, True, False, False),
    "frame_skip": (4, 5, 4, 4),
    "noop_max": (0, 0, 30, 30),
    "fire_on_reset": (False, False, True, False),
    "terminal_on_life_loss": (False, False, True, True),
    "fresh_start_on_life_loss": (False, False, True, True),
    "max_frames": (108_000, 18_000, 400_000, 108_000),
    "eval_deterministic": (True, True, False, True),
    "eval_epsilon": (0.01, 0.01, 0.0, 0.001),
    "eval_max_steps": (108_000, 108_000, 108_000, 108_000),  # max_frames always comes first
}

ATARI_3_VAL = ("Assault", "MsPacman", "YarsRevenge")
ATARI_5 = ("BattleZone", "DoubleDunk", "NameThisGame", "Phoenix", "Qbert")
ATARI_26 = (
    "Alien", "Amidar", "Assault", "Asterix", "BankHeist", "BattleZone", "Boxing", "Breakout", "ChopperCommand",
    "CrazyClimber", "DemonAttack", "Freeway", "Frostbite", "Gopher", "Hero", "Jamesbond", "Kangaroo", "Krull",
    "KungFuMaster", "MsPacman", "Pong", "PrivateEye", "Qbert", "RoadRunner", "Seaquest", "UpNDown",
)  # fmt: skip


def rules_of(protocol: str) -> dict[str, Any]:
    """Return the settings that a protocol stands for."""
    column = get_args(ProtocolName).index(protocol)
    return {name: values[column] for name, values in RULES.items()}


def matching_protocol(config: Any) -> str | None:
    """Return the protocol all of whose rules the config has, if there is one."""
    rules = {name: getattr(config, name) for name in RULES}
    for protocol in get_args(ProtocolName):
        if rules == rules_of(protocol):
            return protocol
    return None
