from ppo_mx.algorithm.collector import Actors, EnvError  # SHIM  # noqa
