# SHIM
import sys

from ppo_mx.envs import runner

sys.modules[__name__] = runner
