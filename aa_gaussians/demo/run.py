"""`aa-gaussians demo`."""

from __future__ import annotations

import json
import shlex
import warnings
from pathlib import Path

from aa_gaussians.demo.picture import comparison
from aa_gaussians.demo.scene import orbit, write_dataset, write_points
from aa_gaussians.export.pipeline import export_run
from aa_gaussians.export.source import to_dataset
from aa_gaussians.method import MethodName
from aa_gaussians.native.backend import default_device
from aa_gaussians.runs.checkpoint import load_run

_METHODS: tuple[MethodName, ...] = ("classic", "mip")
_TRAIN_VIEWS, _TEST_VIEWS = 60, 4


def run_demo(folder: Path, steps: int, size: int) -> None:
    """Leave demo.ply, demo-scores.json and demo.png in `folder`, beside the dataset and runs."""
    if steps < 1:
        raise ValueError(f"--steps must be 1 or more, not {steps}")
    if size % 8 or not 32 <= size <= 2048:
        raise ValueError(f"--size must be a multiple of 8 from 32 to 2048, not {size}")
    data = folder / "demo-scene"
    print(f"Ray tracing {_TRAIN_VIEWS + _TEST_VIEWS} views into {data}", flush=True)
    write_dataset(data, size, _TRAIN_VIEWS, _TEST_VIEWS)
    write_points(data / "points.ply", size * size // 4)

    with warnings.catch_warnings():  # nerfstudio takes seconds to import, and warns about torch
        warnings.simplefilter("ignore", FutureWarning)
        from aa_gaussians.studio.demo import train_blender

    runs, scores = {}, {}
    for method in _METHODS:
        print(f"\nTraining {method}", flush=True)
        where = train_blender(data, data / "points.ply", folder / "runs", method, steps)
        runs[method], scores[method] = (
            load_run(where),
            json.loads((where / "scores.json").read_text()),
        )
    (folder / "demo-scores.json").write_text(json.dumps(scores, indent=2))

    print()
    export_run(runs["mip"], folder / "demo.ply")
    classic, mip = (to_dataset(run)(run.scene).to(default_device()) for run in runs.values())
    view = orbit(_TEST_VIEWS, size, phase=0.5)[1]
    sheet = comparison(
        {"classic": (classic, 1), "mip": (mip, 1), "mip with\nsub-pixels": (mip, "auto")}, view
    )
    sheet.save(folder / "demo.png")

    print("\nPSNR on held-out views" + "".join(f"{f'1/{n}':>7}" for n in (1, 2, 4, 8)))
    for name, score in zip(("classic", "mip with sub-pixels"), scores.values(), strict=True):
        print(f"{name:<22}" + "".join(f"{score[f'psnr_d{n}']:7.1f}" for n in (1, 2, 4, 8)))
    print(f"\nPicture: {folder / 'demo.png'}\nScores:  {folder / 'demo-scores.json'}")
    print(f"Look around with: aa-gaussians view {shlex.quote(str(folder / 'demo.ply'))}")
