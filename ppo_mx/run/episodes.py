from ppo_mx.algorithm.metrics import mean_of_all, note_missing_info  # SHIM  # noqa
