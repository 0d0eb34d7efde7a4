"""Runs or resumes experiments on any capture, and writes their table and figures.

python benchmarks/reproduce.py lego mic --only 'st/mip*' 'mt/*-paper' --out results
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass
from fnmatch import fnmatch
from pathlib import Path

import tyro
from experiments import ALL, Experiment
from results_page import write_results
from scoring import score

from aa_gaussians.atomic import replacing
from aa_gaussians.training.schedule import FULL_RUN


@dataclass(frozen=True)
class Size:
    """How much smaller than the papers' the runs are."""

    steps: int
    downscale: int | None
    max_gaussians: int | None

    def __str__(self) -> str:
        parts = {"": self.steps, "d": self.downscale, "max": self.max_gaussians}
        return "-".join(f"{prefix}{value}" for prefix, value in parts.items() if value)

    def arguments(self) -> list[str]:
        """For the end of ns-train's command, as a parser's flags must come last."""
        words = ["--max-num-iterations", self.steps]
        if self.max_gaussians:
            words += ["--pipeline.model.max-gaussians", self.max_gaussians]
        if self.downscale:
            words += ["nerfstudio-data", "--downscale-factor", self.downscale]
            words += ["--load-3D-points", True]
        return [str(word) for word in words]


def clocks() -> dict[str, float]:
    times = os.times()
    return {"seconds": times.elapsed, "cpu_seconds": times.children_user + times.children_system}


def train(experiment: Experiment, data: Path, folder: Path, size: Size) -> dict[str, float]:
    """Trains into `folder`, or goes on from its checkpoint. Returns the time of all attempts."""
    record = folder / "time.json"
    spent = json.loads(record.read_text()) if record.exists() else {}
    if not any(folder.glob("run/*/0/scores.json")):
        flags = ["--data", data, "--output-dir", folder]
        flags += ["--experiment-name", "run", "--timestamp", "0", "--vis", "tensorboard"]
        flags += ["--steps-per-eval-image", "0", "--steps-per-eval-all-images", "0"]
        folder.mkdir(parents=True, exist_ok=True)
        start = clocks()
        try:
            ns_train = Path(sys.executable).with_name("ns-train")
            subprocess.run(
                [ns_train, *experiment.arguments(), *flags, *size.arguments()], check=True
            )
        finally:
            spent = {name: spent.get(name, 0) + now - start[name] for name, now in clocks().items()}
            write_json(record, spent)
    return spent


def write_json(path: Path, content: dict) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, indent=2).encode())


def main(
    captures: tuple[Path, ...],
    /,
    only: tuple[str, ...] = ("*",),
    out: Path = Path("outputs/results"),
    steps: int = FULL_RUN,
    downscale: int | None = None,
    max_gaussians: int | None = None,
    lpips_views: int | None = None,
    page: Path | None = None,
) -> None:
    """Train and score each experiment that is not finished, then write OUT/results.md.

    Args:
        captures: Blender, COLMAP or nerfstudio folders.
        only: Patterns for PROTOCOL/VARIANT, as experiments.py lists them.
        out: Where runs, the table and the figures go.
        steps: The length of each run.
        downscale: How many times smaller level 1 is than the photos.
        max_gaussians: A cap on the Gaussians of each run.
        lpips_views: Take LPIPS, which is slow on a CPU, from only this many of the test views.
        page: A Markdown file in which to rewrite each table between two <!-- lego-30000-st -->.
    """
    for pattern in only:
        if not any(fnmatch(str(each), pattern) for each in ALL):
            sys.exit(f"No experiment matches {pattern!r}. They are: {' '.join(map(str, ALL))}")
    names = [capture.resolve().name for capture in captures]
    if len(set(names)) < len(names):
        sys.exit("Results are filed under each capture's folder name, and two of these share one.")
    chosen = [each for each in ALL if any(fnmatch(str(each), pattern) for pattern in only)]
    size = Size(steps, downscale, max_gaussians)
    for name, capture in zip(names, captures, strict=True):
        for experiment in chosen:
            folder = out / f"{name}-{size}" / str(experiment)
            if not (folder / "result.json").exists():
                spent = train(experiment, capture, folder, size)
                result = score(folder, lpips_views) | spent | asdict(size) | {"scene": name}
                write_json(folder / "result.json", result)
    write_results(out, page)


if __name__ == "__main__":
    tyro.cli(main)
