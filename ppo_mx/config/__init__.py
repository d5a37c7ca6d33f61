"""The settings of a run, and the user's code that they name."""
