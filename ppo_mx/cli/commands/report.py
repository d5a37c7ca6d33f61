from ppo_mx.cli.report import report as main  # SHIM  # noqa
