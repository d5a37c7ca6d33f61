"""The life of a run around the algorithm: setting it up, checks, logs, evaluation, signals and saving."""
