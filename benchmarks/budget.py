"""Scores exports within a budget, and levels of detail, on a run's test photos.

python benchmarks/budget.py bonsai RUN courthouse RUN --page docs/export.md
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, get_args

import tyro
from nerfstudio.utils.eval_utils import eval_setup
from timing import publish, table

from aa_gaussians.export.options import Options
from aa_gaussians.export.pipeline import export
from aa_gaussians.export.source import Source, to_dataset
from aa_gaussians.formats import load
from aa_gaussians.runs.checkpoint import load_run

Case = Literal["formats", "quarter", "quarter-of-file", "megabytes", "levels"]
_HEADER = ["Scene", "Export", "Gaussians", "MB", "PSNR", "Against the full PLY", "CPU seconds"]


class Exports:
    """Exports one run, reads each file back, and draws it as a web viewer does: no sub-pixels."""

    def __init__(self, run: Path, folder: Path) -> None:
        config, pipeline, _, _ = eval_setup(run / "config.yml", test_mode="test")
        self._views, self._folder = pipeline.datamanager.eval_views, folder
        self._scorer = replace(pipeline.scorer(), subpixels=1, lpips=None, colour_fit=False)
        self._level = min(config.pipeline.datamanager.train_downscales)
        self._run, self._to_model = run, to_dataset(load_run(run)).inverse()
        self._full, self._full_seconds = self._export(run, "full.ply")
        self._full_psnrs: dict[int, float] = {}

    def rows(self, cases: tuple[Case, ...]) -> Iterator[list[str]]:
        run, quarter = self._run, len(load(self._full[0])) // 4
        yield self._row("`.ply`", self._full[0], self._full_seconds)
        if "formats" in cases:
            for ending in (".compressed.ply", ".spz", ".sog"):
                paths, seconds = self._export(run, "all" + ending)
                yield self._row(f"`{ending}`", paths[0], seconds)
        if "quarter" in cases:
            paths, seconds = self._export(run, "quarter.ply", max_gaussians=quarter)
            yield self._row("`.ply`, a quarter", paths[0], seconds)
        if "quarter-of-file" in cases:
            paths, seconds = self._export(self._full[0], "blind.ply", max_gaussians=quarter)
            yield self._row("`.ply`, a quarter, from the full PLY", paths[0], seconds)
        if "megabytes" in cases:
            paths, seconds = self._export(run, "small.sog", max_megabytes=1.0)
            yield self._row("`.sog`, `--max-megabytes 1`", paths[0], seconds)
        if "levels" in cases:
            paths, seconds = self._export(run, "levels.ply", levels=2)
            yield self._row("level 1, at half size", paths[1], None, zoom=2)
            yield self._row("level 2, at a quarter size", paths[2], seconds, zoom=4)

    def _export(self, source: Path, name: str, **options: float) -> tuple[list[Path], float]:
        start = time.process_time()
        written = export(Source.read(source), self._folder / name, Options(**options))
        return written.paths, time.process_time() - start

    def _row(self, name: str, file: Path, seconds: float | None, zoom: int = 1) -> list[str]:
        if zoom not in self._full_psnrs:
            self._full_psnrs[zoom] = self._psnr(self._full[0], zoom)
        psnr, megabytes = self._psnr(file, zoom), file.stat().st_size / 1e6
        change = psnr - self._full_psnrs[zoom]
        cells = [f"{len(load(file)):,}", f"{megabytes:.2f}", f"{psnr:.2f}", f"{change:+.2f}"]
        return [name, *cells, "" if seconds is None else f"{seconds:.1f}"]

    def _psnr(self, file: Path, zoom: int) -> float:
        scene = self._to_model(load(file)).to(self._scorer.scene.means.device)
        scorer = replace(self._scorer, scene=scene, levels=[self._level * zoom])
        return scorer.summary(self._views)["psnr"]


def main(
    runs: dict[str, Path], /, cases: tuple[Case, ...] = get_args(Case), page: Path | None = None
) -> None:
    """Print each export's size, its score at the level that the run was trained on, and its time.

    Args:
        runs: Pairs of a name and a run's folder.
        cases: The exports to make besides the full PLY.
        page: A Markdown file in which to rewrite the table between two <!-- budget -->.
    """
    rows = []
    for name, run in runs.items():
        with TemporaryDirectory() as folder:
            for row in Exports(run, Path(folder)).rows(cases):
                print(name, *row, flush=True)
                rows.append([name, *row])
    publish(page, "budget", table(_HEADER, rows))


if __name__ == "__main__":
    tyro.cli(main)
