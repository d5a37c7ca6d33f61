from ppo_mx.arrays import Batch, Fields, LossData, Prediction  # SHIM  # noqa
