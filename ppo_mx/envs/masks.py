from ppo_mx.envs.actions import encode_mask  # SHIM  # noqa
