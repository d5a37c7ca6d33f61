"""Rollouts and the statistics drawn from them. NumPy only."""
