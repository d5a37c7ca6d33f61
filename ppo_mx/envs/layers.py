# SHIM
from types import SimpleNamespace
from typing import Any

from ppo_mx.envs import make
from ppo_mx.envs.make import all_layers, env_name, keeps_state, layers  # noqa


def may_remember(layer: Any) -> bool:
    config: Any = SimpleNamespace(_suite=SimpleNamespace(name="atari"))
    return make.may_remember(layer, config)
