"""Times subpixels="auto" at and between the levels, against the plain full-size frame.

python benchmarks/zoom.py bonsai RUN lego RUN
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import tyro
from timing import interleaved_seconds, publish, table

from aa_gaussians import render
from aa_gaussians.native import backend
from aa_gaussians.runs.checkpoint import load_run

_ZOOMS = [2 ** (step / 8) for step in range(25)]
_LEVELS = (1, 2, 4, 8)


def ratios(folder: Path, views: int) -> list[str]:
    run = load_run(folder)
    draw = partial(render, run.scene.to(backend.default_device()), background=run.background)
    totals: Counter[str] = Counter()
    for camera in run.cameras[:: max(len(run.cameras) // views, 1)][:views]:
        frames: dict[str, Callable[[], object]] = {"plain": partial(draw, camera)}
        for zoom in _ZOOMS:
            frames[str(zoom)] = partial(draw, camera.scaled(1 / zoom), subpixels="auto")
        totals.update(interleaved_seconds(frames))
    times = {zoom: totals[str(zoom)] / totals["plain"] for zoom in _ZOOMS}
    worst = max(times, key=times.__getitem__)
    return [*(f"{times[zoom]:.2f}" for zoom in (*_LEVELS, worst)), f"1/{worst:.2f}"]


def main(runs: dict[str, Path], /, views: int = 10, page: Path | None = None) -> None:
    """Print frame times as multiples of the full-size frame's without sub-pixels.

    Args:
        runs: Pairs of a name and a run's folder.
        views: How many of each run's training cameras to time.
        page: A Markdown file in which to rewrite the table between two <!-- zoom -->.
    """
    rows = ([name, *ratios(folder, views)] for name, folder in runs.items())
    sizes = (f"1/{level}" for level in _LEVELS)
    publish(page, "zoom", table(["", *sizes, f"Worst of {len(_ZOOMS)} sizes", "At"], rows))


if __name__ == "__main__":
    tyro.cli(main)
