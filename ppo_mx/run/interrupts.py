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
    in_main_thread = threading.current_thread() is threading.main_thread()
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [number for number in STOP_SIGNALS if in_main_thread and not (under_nohup and number == signal.SIGHUP)]
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old_handler in previous.items():
            signal.signal(number, old_handler)


class Interrupts:
    """A signal is noted, and raised by the next `check`. If an env hangs before that, it is raised there."""

    def __init__(self) -> None:
        self._deadline: float | None = None
        self._shielded = False
        self._timer: threading.Timer | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        with handling_signals(self._note):
            try:
                yield
            finally:
                if self._timer:
                    self._timer.cancel()

    @contextmanager
    def shield(self) -> Iterator[None]:
        self._shielded = True
        try:
            yield
        finally:
            self._shielded = False

    def is_stopping(self) -> bool:
        return self._deadline is not None

    def check(self) -> None:
        if self.is_stopping():
            raise KeyboardInterrupt

    def _note(self, number: int, frame: Any) -> None:
        if self._deadline is None:
            self._deadline = time.monotonic() + PATIENCE_SECONDS
            self._timer = threading.Timer(PATIENCE_SECONDS, signal.pthread_kill, (threading.get_ident(), number))
            self._timer.start()
        elif time.monotonic() >= self._deadline and not self._shielded:
            raise KeyboardInterrupt
