"""The named protocols and sets of games."""

import copy
import dataclasses
from typing import get_args

import pytest

import ppo_mx
from atari import AtariConfig
from atari.games import find_game, title_of
from atari.protocols import RULES, ProtocolName, rules_of
from helpers import ROOT, TINY_FLAGS
from ppo_mx.cli.parser import parse_settings
from ppo_mx.config.experiment import Experiment, base_config
from ppo_mx.config.setting_types import to_flag

CONTRARY = AtariConfig(
    sticky_actions=0.5, frame_skip=2, noop_max=7, max_frames=99, eval_epsilon=0.3, eval_max_steps=5, frame_height=60
)
WAYS = {
    "constructor": lambda **settings: AtariConfig(frame_height=60, **settings),
    "replace": CONTRARY.replace,
    "flags": lambda **settings: parse_settings(CONTRARY, [f"--{name}={value}" for name, value in settings.items()]),
}


def rules(config):
    return {name: getattr(config, name) for name in RULES}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("protocol", get_args(ProtocolName))
def test_a_protocol_sets_every_rule_and_leaves_the_agent(protocol, way):
    config = WAYS[way](protocol=protocol)._validated()
    assert rules(config) == rules_of(protocol)
    assert (config._suite.protocol_name(), config.frame_height, config.clip_rewards) == (protocol, 60, True)
    assert base_config(Experiment(config).to_data()) == config
    assert vars(copy.deepcopy(config)) == vars(config)


@pytest.mark.parametrize("way", WAYS)
def test_a_rule_set_by_hand_wins_and_ends_the_name(way):
    together = WAYS[way](noop_max=3, protocol="dopamine")
    assert together == WAYS[way](protocol="dopamine").replace(noop_max=3)
    assert rules(together) == rules_of("dopamine") | {"noop_max": 3}
    assert (together.protocol, together._suite.protocol_name()) == (None, None)
    assert together.replace(noop_max=0).protocol == "dopamine"


def test_a_copy_that_would_lose_the_protocol_or_a_rule_is_refused():
    with pytest.raises(ppo_mx.InputError, match=r"config\.replace"):
        dataclasses.replace(CONTRARY, protocol="dopamine")
    with pytest.raises(ppo_mx.InputError, match=r"config\.replace"):
        dataclasses.replace(AtariConfig(protocol="dopamine"), noop_max=3)
    with pytest.raises(ppo_mx.InputError, match="'machado'"):
        CONTRARY.replace(protocol="nature")


def test_an_id_does_not_change_a_protocols_sticky_actions():
    assert AtariConfig()._changed(protocol="baselines", env="ALE/Pong-v5")._validated().sticky_actions == 0
    assert AtariConfig(protocol="baselines")._changed(env="ALE/Pong-v5")._validated().sticky_actions == 0


@pytest.mark.parametrize("code", [{"env_factory": "mine:make"}, {"env_wrappers": ("mine:Wrapper",)}], ids=str)
def test_the_users_env_code_ends_the_name(code):
    config = AtariConfig(protocol="dopamine", **code)
    assert (rules(config), config._suite.protocol_name()) == (rules_of("dopamine"), None)


def test_the_manuals_table():
    page = (ROOT / "docs/atari.md").read_text()
    for name, values in RULES.items():
        assert f"| `{name}` | {' | '.join(map(to_flag, values))} |" in page


def test_the_sets_of_games():
    sets = AtariConfig()._suite.env_sets()
    assert {name: len(set(games)) for name, games in sets.items()} == {
        "atari-3-val": 3,
        "atari-5": 5,
        "atari-26": 26,
        "atari-57": 57,
    }
    assert all(set(games) <= set(sets["atari-57"]) for games in sets.values())
    assert all(title_of(find_game(game).rom) == game for game in sets["atari-57"])


@pytest.mark.slow
def test_an_evaluation_under_a_protocol(cli):
    cli("train", "atari", *TINY_FLAGS, "--total-steps=32", "--run-dir=run")
    score = ppo_mx.evaluate("run", episodes=1, protocol="baselines")
    played = score["origin"]["protocol"]
    assert (played["protocol"], played["max_frames"], played["fresh_start_on_life_loss"]) == (
        "baselines",
        400_000,
        True,
    )
    score = ppo_mx.evaluate("run", episodes=1, protocol="dopamine", max_steps=5)
    played = score["origin"]["protocol"]
    assert (played["protocol"], played["eval_epsilon"], score["deterministic"]) == (None, 0.01, True)
    with pytest.raises(ppo_mx.InputError, match="cannot run with different observations or actions"):
        ppo_mx.evaluate("run", protocol="machado")


@pytest.mark.slow
def test_an_evaluation_says_which_protocol_it_follows(cli):
    cli("train", "atari", *TINY_FLAGS, "--protocol=dopamine", "--total-steps=32", "--run-dir=run")
    assert "Scoring under the dopamine protocol." in cli("evaluate", "run", "--episodes=1").err
    shortened = cli("evaluate", "run", "--episodes=1", "--max-steps=5").err
    assert "changes a rule of the dopamine protocol" in shortened
    assert "Scoring under" not in shortened
