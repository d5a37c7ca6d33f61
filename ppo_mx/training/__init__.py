"""The training loop, and what joins envs, agent and run folder to it."""
