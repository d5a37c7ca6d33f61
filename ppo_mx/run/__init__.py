"""The loop around the algorithm: evaluation, logs, checkpoints and signals."""
