from ppo_mx.envs.adapters import check_result  # SHIM  # noqa
