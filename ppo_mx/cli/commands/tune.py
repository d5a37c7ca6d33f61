from ppo_mx.cli.tune import tune as main  # SHIM  # noqa
