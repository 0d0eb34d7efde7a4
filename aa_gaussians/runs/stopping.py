"""Turns the signals that would end a run into a request to stop."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_ALWAYS = ("SIGINT", "SIGTERM")
_UNLESS_TAKEN = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
"""A closed terminal, and job schedulers' warnings. Under nohup, a hang-up stays ignored."""
_ECHO_SECONDS = 1.0
"""One Ctrl-C can arrive twice: from the terminal, and passed on by a wrapper such as `timeout`."""


@contextmanager
def stopping_on_signals(request_stop: Callable[[int], None]) -> Iterator[None]:
    """Call `request_stop` with the signal's number. A later Ctrl-C does not wait."""
    first: float | None = None

    def handle(number: int, _: object) -> None:
        nonlocal first
        if first is None:
            first = time.monotonic()
            request_stop(number)
        elif number == signal.SIGINT and time.monotonic() - first > _ECHO_SECONDS:
            raise KeyboardInterrupt

    numbers = [
        each
        for each in signal.Signals
        if each.name in _ALWAYS
        or (each.name in _UNLESS_TAKEN and signal.getsignal(each) == signal.SIG_DFL)
    ]
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in numbers if on_main_thread}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
