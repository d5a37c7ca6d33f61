"""PPO. Begin with ppo.py."""
