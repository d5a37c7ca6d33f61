from ppo_mx.envs.open import open_in_process  # SHIM  # noqa
