"""Training seeds by a grid of settings."""
