from ppo_mx.algorithm.action_distribution import DETERMINISTIC  # SHIM  # noqa
