"""What `prepare` prints while it works."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

_SECONDS_PER_LINE, _SECONDS_PER_LOOK = 10.0, 0.5

Advance = Callable[[int], None]


@contextmanager
def stage(title: str, total: int) -> Iterator[Advance]:
    """A bar on a terminal, and a line every few seconds in a log."""
    console, done = Console(), 0
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    start = last_line = time.monotonic()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(title, total=total)

        def advance(count: int) -> None:
            nonlocal done, last_line
            done = min(done + count, total)
            bar.update(task, completed=done)
            if not console.is_terminal and time.monotonic() - last_line >= _SECONDS_PER_LINE:
                last_line = time.monotonic()
                print(f"{title}: {done} of {total}", flush=True)

        yield advance
    print(f"{title}: done in {time.monotonic() - start:.0f} s", flush=True)


@contextmanager
def following(count: Callable[[], int], advance: Advance) -> Iterator[None]:
    """Advances a stage as `count` grows, during a native call that reports nothing itself."""
    finished = threading.Event()

    def watch(seen: int) -> None:
        while not finished.wait(_SECONDS_PER_LOOK):
            before, seen = seen, count()
            advance(seen - before)

    watcher = threading.Thread(target=watch, args=(count(),))
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()
