"""Notes for the person at the terminal. Only results go to stdout."""

import sys


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
