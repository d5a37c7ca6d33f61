"""Several agents."""

from ppo_mx import Config

config = Config(env_factory="mpe2.simple_spread_v4:parallel_env", central_critic=True)
