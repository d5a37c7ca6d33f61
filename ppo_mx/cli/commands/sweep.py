from ppo_mx.cli.sweep import sweep as main  # SHIM  # noqa
