from ppo_mx.cli.sweep import parse_seeds as read_seeds  # SHIM  # noqa
