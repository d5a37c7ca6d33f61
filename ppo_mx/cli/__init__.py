"""The ppo-mx command."""
