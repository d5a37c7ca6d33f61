from ppo_mx.algorithm.rollout import gae, gae_targets  # SHIM  # noqa
