from ppo_mx.config.metadata import refuse_idle_setting  # SHIM  # noqa
