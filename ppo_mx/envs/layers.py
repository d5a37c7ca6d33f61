"""Looking into an env of any kind: Gymnasium's, a vector of those, or PettingZoo's."""

import sys
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorRewardWrapper, VectorWrapper

from ppo_mx.errors import InputError

FORGETFUL_PACKAGES = ("gymnasium", "ale_py", "atari", "ppo_mx", "pettingzoo", "mpe2")
"""Their envs begin each episode from its seed alone."""
# Their statistics would be missing from the saved policy, or from the scores. Each is known by an attribute.
NORMALIZERS = {
    "obs_rms": ("NormalizeObservation", "--normalize-observations"),
    "return_rms": ("NormalizeReward", "--scale-rewards"),
}


def is_pettingzoo(env: Any, kind: str = "ParallelEnv") -> bool:
    return isinstance(env, getattr(sys.modules.get("pettingzoo"), kind, ()))


def layers(env: Any) -> list[Any]:
    """The env and its wrappers, innermost first."""
    if isinstance(env, gym.Wrapper | VectorWrapper):
        return [*layers(env.env), env]
    for inner in map(vars(env).get, ("env", "aec_env")) if not isinstance(env, gym.Env | VectorEnv) else ():
        if is_pettingzoo(inner) or is_pettingzoo(inner, "AECEnv"):
            return [*layers(inner), env]
    return [env]


def all_layers(env: Any) -> list[Any]:
    """Also those of the first env inside a SyncVectorEnv."""
    innermost = layers(env)[0]
    return [*(layers(innermost.envs[0]) if isinstance(innermost, SyncVectorEnv) else ()), *layers(env)]


def env_name(env: Any) -> str:
    innermost = all_layers(env)[0]
    named = getattr(getattr(innermost, "spec", None), "id", None) or getattr(innermost, "metadata", {}).get("name")
    return named or type(innermost).__name__


def keeps_state(layer: Any) -> bool:
    return hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")


def may_remember(layer: Any) -> bool:
    """Whether one episode may depend on those before it."""
    is_known = type(layer).__module__.partition(".")[0] in FORGETFUL_PACKAGES
    return not is_known or isinstance(layer, AsyncVectorEnv) or bool(NORMALIZERS.keys() & vars(layer))


def refuse_hidden_statistics(env: Any) -> None:
    innermost = layers(env)[0]
    for attribute, (name, cure) in NORMALIZERS.items():
        kinds = getattr(gym.wrappers, name), getattr(gym.wrappers.vector, name)
        is_inside = isinstance(innermost, AsyncVectorEnv) and any(innermost.call("has_wrapper_attr", attribute))
        if is_inside or any(type(layer) in kinds for layer in all_layers(env)):
            raise InputError(f"{name} keeps statistics that a run cannot save. Use {cure} in its place.")
    for layer in (layer for layer in layers(env) if isinstance(layer, VectorRewardWrapper)):
        raise InputError(
            f'{type(layer).__name__} hides the raw score. Put the changed reward in info["learner_reward"], '
            "or change it in a rollout_hook."
        )
