"""Python imports this in each process that a test starts. They are many and short-lived, and need few collections."""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
