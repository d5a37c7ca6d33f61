"""One module for each ppo-mx command."""
