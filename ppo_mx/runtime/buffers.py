from ppo_mx.runtime.engine import Buffer, FlatArrays  # SHIM  # noqa
