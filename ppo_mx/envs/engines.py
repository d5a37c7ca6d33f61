"""EnvPool and ale-py's vector env, made to keep the contract of any other vector env."""

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from ppo_mx.envs.layers import layers
from ppo_mx.errors import InputError, suggest
from ppo_mx.extras import require_extra


class _Pool(VectorEnv):
    """EnvPool takes a seed only when it is built, so a seeded reset builds it again."""

    def __init__(self, pool: Any, name: str) -> None:
        options = pool.config
        for option in (option for option in ("reward_clip", "episodic_life") if options.get(option)):
            raise InputError(f"EnvPool's {option} hides the raw score. Turn it off, or use the atari preset.")
        if pool.is_async or options["max_num_players"] > 1:
            raise InputError("An EnvPool env must have one player, and a batch_size that equals num_envs.")
        self._pool, self.num_envs, self.render_mode = pool, pool.num_envs, pool.render_mode
        self.metadata = pool.metadata | {"name": name, "is_mujoco": "xml_file" in options}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It rounds its own bounds, and says so.
            self.single_observation_space, self.single_action_space = pool.observation_space, pool.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            old = self._pool
            self._pool = type(old)(type(old.spec)(old.spec.config._replace(seed=seed, env_seed=[])))
            kept = {name: value for name, value in vars(old).items() if name.startswith(("_render_", "_gym_"))}
            vars(self._pool).update(kept)
        return self._pool.reset(options=options)

    def step(self, actions: Any) -> Any:
        return self._pool.step(actions)

    def render(self) -> Any:
        return self._pool.render()

    def close_extras(self, **kwargs: Any) -> None:
        self._pool.close()


def make_pool(env_id: str, keywords: dict[str, Any]) -> VectorEnv:
    require_extra("envpool", "vector_env envpool")
    import envpool

    if env_id not in (known := envpool.list_all_envs()):
        raise InputError(f"EnvPool has no env {env_id!r}.{suggest(env_id, known)} Or use --vector-env none.")
    try:
        return _Pool(envpool.make(env_id, "gymnasium", **keywords), env_id)
    except TypeError as error:
        raise InputError(f"EnvPool's {env_id} does not take these env_kwargs: {error}.") from None


class _SignsForTheLearner(VectorWrapper):
    def step(self, actions: Any) -> Any:
        *results, info = self.env.step(actions)
        return *results, info | {"learner_reward": np.sign(results[1])}


@contextmanager
def keeping_raw_atari_rewards() -> Iterator[None]:
    """ale-py's vector env clips rewards by default, which loses the score. `adapted` clips them for the learner."""
    from ale_py.vector_env import AtariVectorEnv

    build = AtariVectorEnv.__init__

    @functools.wraps(build)
    def build_unclipped(env: Any, *arguments: Any, reward_clipping: bool = True, **options: Any) -> None:
        build(env, *arguments, reward_clipping=False, **options)
        env.was_to_clip_rewards = reward_clipping

    AtariVectorEnv.__init__ = build_unclipped  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        AtariVectorEnv.__init__ = build  # type: ignore[method-assign]


def adapted(env: VectorEnv) -> VectorEnv:
    innermost, *wrappers = layers(env)
    if hasattr(innermost, "all_env_ids"):
        innermost = _Pool(innermost, type(innermost).__name__.removesuffix("GymnasiumEnvPool"))
    elif getattr(innermost, "was_to_clip_rewards", False):
        innermost = _SignsForTheLearner(innermost)
    if wrappers:
        wrappers[0].env = innermost
    return env if wrappers else innermost
