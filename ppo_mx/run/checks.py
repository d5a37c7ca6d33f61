# SHIM: the whole file.
from ppo_mx.algorithm.agent import Agent

check_network = Agent.check_network
check_network_is_unchanged = Agent.check_traces_unchanged
