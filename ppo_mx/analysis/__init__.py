"""Comparing runs: curves, plots and score tables. Nothing here imports MXNet or the user's modules."""
