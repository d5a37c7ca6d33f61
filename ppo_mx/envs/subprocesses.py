# SHIM: see ppo_mx.envs.open
