"""What a run prints."""

from __future__ import annotations

import time
from collections.abc import Sequence
from datetime import timedelta

from nerfstudio.utils.rich_utils import CONSOLE
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Table

_SECONDS_PER_LINE = 10.0


def say(message: str, style: str | None = None) -> None:
    """Print text as it is: a path in it is neither wrapped nor taken for markup."""
    CONSOLE.print(message, style=style, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_scores(scores: dict[str, float], levels: Sequence[int], views: int) -> None:
    suffixes = {f"1/{level}": f"_d{level}" for level in sorted(set(levels))} | {"mean": ""}
    table = Table(f"{views} eval views", *suffixes)
    for name, digits in (("psnr", 2), ("ssim", 4), ("lpips", 4)):
        if name in scores:
            values = [scores.get(name + suffix) for suffix in suffixes.values()]
            table.add_row(name.upper(), *("" if v is None else f"{v:.{digits}f}" for v in values))
    CONSOLE.print(table)


class TrainingProgress:
    """A bar on a terminal, and a line every few seconds in a log."""

    def __init__(self, done: int, total: int, enabled: bool) -> None:
        self._total, self._lines = total, enabled and not CONSOLE.is_terminal
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            "{task.description}",
            console=CONSOLE,
            disable=not (enabled and CONSOLE.is_terminal),
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("", total=total, completed=done)
        self._last_line = -_SECONDS_PER_LINE

    def __enter__(self) -> TrainingProgress:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def update(self, done: int, loss: float, gaussians: int, step_seconds: float) -> None:
        status = f"loss {loss:.4f}, {gaussians:,} Gaussians, {step_seconds * 1e3:.1f} ms a step"
        self._bar.update(self._task, completed=done, description=status)
        now = time.monotonic()
        if self._lines and (now - self._last_line >= _SECONDS_PER_LINE or done == self._total):
            self._last_line = now
            left = timedelta(seconds=round((self._total - done) * step_seconds))
            say(f"Step {done}/{self._total}: {status}, {left} left")
