from ppo_mx.run_folder.files import Row, Table  # SHIM  # noqa
