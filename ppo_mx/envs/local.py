from ppo_mx.envs.runner import EnvRunner as LocalEnvs  # SHIM  # noqa
