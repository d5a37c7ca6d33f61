"""PPO itself. Start at ppo.py."""
