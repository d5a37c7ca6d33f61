from atari.config import reference_scores  # SHIM  # noqa
