from ppo_mx.runtime import Forward, Gradient, Loss, Runtime  # SHIM  # noqa
