"""What a run prints."""

from __future__ import annotations

import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from nerfstudio.utils.rich_utils import CONSOLE
from rich.progress import BarColumn, MofNCompleteColumn, Progress
from rich.table import Table

from aa_gaussians.runs.folder import CONFIG

_SECONDS_PER_LINE = 10.0
_SHORT_RUN = 3000


def say(message: str, style: str | None = None) -> None:
    """Print text as it is: a path in it is neither wrapped nor taken for markup."""
    with suppress(OSError):  # a terminal that has closed must not keep a run from saving
        CONSOLE.print(
            message, style=style, markup=False, highlight=False, emoji=False, soft_wrap=True
        )


def warn(message: str) -> None:
    say(message, "yellow")


@contextmanager
def hushed() -> Iterator[None]:
    """Leave out nerfstudio's remarks on its own workings."""
    with CONSOLE.capture():
        yield


def print_next_commands(folder: Path) -> None:
    config = shlex.quote(str(folder / CONFIG))
    say(f"Training finished. Config file: {folder / CONFIG}", "bold green")
    say(f"View it:   ns-viewer --load-config {config}")
    say(f"Export it: aa-gaussians export {shlex.quote(str(folder))} scene.ply")


def print_how_to_resume(method_name: str, folder: Path, *flags: str) -> None:
    say(shlex.join(["ns-train", method_name, "--load-config", str(folder / CONFIG), *flags]))


def print_scores(scores: dict[str, float], levels: Sequence[int], views: int) -> None:
    suffixes = {f"1/{level}": f"_d{level}" for level in sorted(set(levels))} | {"mean": ""}
    table = Table(f"{views} eval views", *suffixes)
    for prefix in ("", "cc_"):
        for name, digits in (("psnr", 2), ("ssim", 4), ("lpips", 4)):
            values = [scores.get(prefix + name + suffix) for suffix in suffixes.values()]
            if any(value is not None for value in values):
                cells = ("" if value is None else f"{value:.{digits}f}" for value in values)
                table.add_row(prefix + name if prefix else name.upper(), *cells)
    CONSOLE.print(table)


class TrainingProgress:
    """A bar on a terminal, and a line every few seconds in a log."""

    def __init__(self, done: int, total: int, enabled: bool) -> None:
        self._total, self._lines = total, enabled and not CONSOLE.is_terminal
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            "{task.description}",
            console=CONSOLE,
            disable=not (enabled and CONSOLE.is_terminal),
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("", total=total, completed=done)
        self._last_line = -_SECONDS_PER_LINE
        self._offers_short_run = enabled and done == 0 and total >= 2 * _SHORT_RUN

    def __enter__(self) -> TrainingProgress:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # the terminal has closed
            self._bar.stop()

    def update(self, done: int, loss: float, gaussians: int, seconds: float, left: float) -> None:
        if self._offers_short_run:
            self._offers_short_run, whole = False, left + done * seconds
            say(
                f"This run should take about {_roughly(whole)}. A rougher scene, with "
                f"--max-num-iterations {_SHORT_RUN}, would take about "
                f"{_roughly(whole * _SHORT_RUN / self._total)}."
            )
        status = f"loss {loss:.4f}, {gaussians:,} Gaussians, {seconds * 1e3:.1f} ms a step"
        status += f", {timedelta(seconds=round(left))} left"
        self._bar.update(self._task, completed=done, description=status)
        now = time.monotonic()
        if self._lines and (now - self._last_line >= _SECONDS_PER_LINE or done == self._total):
            self._last_line = now
            say(f"Step {done}/{self._total}: {status}")


def _roughly(seconds: float) -> str:
    """With no more digits than a forecast has."""
    if seconds < 100:
        return f"{max(round(seconds, -1), 10):.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:.1f} hours"
