from ppo_mx.cli.program import output_file  # SHIM  # noqa
