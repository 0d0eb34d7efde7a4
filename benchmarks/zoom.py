"""Times subpixels="auto" at and between the levels, against the plain full-size frame.

python benchmarks/zoom.py lego RUN mic RUN --page docs/results.md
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

_ZOOMS = (1, 1.15, 1.3, 1.5, 1.75, 2, 2.3, 2.6, 3, 4, 5.2, 6, 8, 16)
_VIEWS = 10


def ratios(folder: Path) -> list[str]:
    run = load_run(folder)
    draw = partial(render, run.scene.to(backend.default_device()), background=run.background)
    totals: Counter[str] = Counter()
    for camera in run.cameras[:: max(len(run.cameras) // _VIEWS, 1)]:
        frames: dict[str, Callable[[], object]] = {"plain": partial(draw, camera)}
        for zoom in _ZOOMS:
            frames[str(zoom)] = partial(draw, camera.scaled(1 / zoom), subpixels="auto")
        totals.update(interleaved_seconds(frames))
    return [f"{totals[str(zoom)] / totals['plain']:.2f}" for zoom in _ZOOMS]


def main(runs: dict[str, Path], /, page: Path | None = None) -> None:
    """Print each zoom's frame time as a multiple of the full-size frame's without sub-pixels.

    Args:
        runs: Pairs of a name and a run's folder.
        page: A Markdown file in which to rewrite the table between two <!-- zoom -->.
    """
    rows = ([name, *ratios(folder)] for name, folder in runs.items())
    publish(page, "zoom", table(["Zoomed out by", *map(str, _ZOOMS)], rows))


if __name__ == "__main__":
    tyro.cli(main)
