"""Ctrl-C, SIGTERM, SIGHUP and SIGUSR1, held back until training can stop cleanly."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ppo_mx.parallel.children import STOP_SIGNALS

PATIENCE_SECONDS = 5.0


@contextmanager
def handling_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Send the stop signals to a handler in this block. Python lets only the main thread do that."""
    numbers = []
    if threading.current_thread() is threading.main_thread():
        numbers = list(STOP_SIGNALS)
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # as under nohup
            numbers.remove(signal.SIGHUP)
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old_handler in previous.items():
            signal.signal(number, old_handler)


class Interrupts:
    """A stop signal is noted, and the next `check` raises it as a KeyboardInterrupt.

    An env may hang before that check. So a timer repeats the signal after a few seconds, and then it is raised at once.
    """

    def __init__(self) -> None:
        self._deadline: float | None = None
        self._shielded = False
        self._timer: threading.Timer | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Hold back the stop signals in this block."""
        with handling_signals(self._note):
            try:
                yield
            finally:
                if self._timer:
                    self._timer.cancel()

    @contextmanager
    def shield(self) -> Iterator[None]:
        """Let no signal interrupt this block, however long it takes."""
        self._shielded = True
        try:
            yield
        finally:
            self._shielded = False

    def is_stopping(self) -> bool:
        """Return whether a signal has come."""
        return self._deadline is not None

    def check(self) -> None:
        """Raise a KeyboardInterrupt if a signal has come."""
        if self.is_stopping():
            raise KeyboardInterrupt

    def _note(self, number: int, frame: Any) -> None:
        if self._deadline is None:
            self._deadline = time.monotonic() + PATIENCE_SECONDS
            self._timer = threading.Timer(PATIENCE_SECONDS, signal.pthread_kill, (threading.get_ident(), number))
            self._timer.start()
        elif time.monotonic() >= self._deadline and not self._shielded:
            raise KeyboardInterrupt
