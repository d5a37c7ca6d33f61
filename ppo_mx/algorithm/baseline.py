from ppo_mx.algorithm.normalization import FEATURE_LIMIT, FittedBaseline  # SHIM  # noqa
