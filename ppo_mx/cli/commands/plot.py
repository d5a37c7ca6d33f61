from ppo_mx.cli.report import plot as main  # SHIM  # noqa
