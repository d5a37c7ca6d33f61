"""One module for each ppo-mx command. Each has a `main(arguments)`."""
