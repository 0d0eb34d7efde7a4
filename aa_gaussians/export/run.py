"""`aa-gaussians export`: from a run's checkpoint to a file."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import torch

from aa_gaussians.export.adapt import VIEWERS, Likeness, adapt, draws_alike, unadapted
from aa_gaussians.export.placement import Similarity
from aa_gaussians.export.portable import needs_rates, portable, viewer_note
from aa_gaussians.formats import load, save
from aa_gaussians.formats.common import up_comments
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method
from aa_gaussians.native.backend import default_device
from aa_gaussians.runs.checkpoint import Run

_VIEWER_CEILING = 35
"""The least that Spark and PlayCanvas score against our image of a file with their own filter."""
_FARTHEST = 1000
"""Float32 blurs a scene whose centre is more than this many of its own radii from the origin."""


def check_request(output: Path, lossless: bool, viewer: str | None) -> None:
    """Refuse at once what would otherwise fail after the fit."""
    if output.suffix.lower() not in (".ply", ".spz") or output.is_dir():
        raise ValueError(f"{output}: the output must be a file whose name ends in .ply or .spz")
    if lossless and output.suffix.lower() == ".spz":
        raise ValueError("SPZ rounds every value, so --lossless needs a .ply")
    if lossless and viewer is not None:
        raise ValueError("--for changes the Gaussians, so it cannot be --lossless")


def export_run(
    run: Run,
    output: Path,
    lossless: bool = False,
    viewer: str | None = None,
    dataset_frame: bool = True,
    steps: int = 1000,
) -> float | None:
    """Write the run's scene. Where that loses anything, print and return the PSNR that is left."""
    check_request(output, lossless, viewer)
    output.parent.mkdir(parents=True, exist_ok=True)
    method, rounds = run.scene.method or Method(), output.suffix.lower() == ".spz"
    if rounds and viewer is None and needs_rates(method):
        print("SPZ has no room for aaa's sampling rates, so this export is adapted with --for 0.3.")
        viewer = "0.3"

    likeness = None
    if rounds or viewer is not None:
        likeness = Likeness(run.scene.to(default_device()), run.cameras, run.background)
    if likeness is None or viewer is None:
        scene = portable(run.scene, lossless)
    else:
        scene = unadapted(run.scene, VIEWERS[viewer])
        if steps > 0 and not draws_alike(method, VIEWERS[viewer]):
            print(f"Unadapted, such a viewer would show {likeness.psnr(scene):.1f} dB.")
            scene = adapt(likeness, VIEWERS[viewer], steps).to("cpu")

    placement = Similarity.identity()
    comments: list[str] = []
    if dataset_frame:
        placement, comments = _dataset_placement(run, scene)
        scene = placement(scene)
    save(scene, output, [*up_comments(placement.turn[:, 2].tolist()), *comments])
    print(f"Wrote {len(scene):,} Gaussians to {output}")
    if note := viewer_note(scene.method):
        print(note)
    if likeness is None:
        return None
    psnr = likeness.psnr(placement.inverse()(load(output)))
    where = "this file" if viewer is None else f"a viewer with 2D filter {viewer}"
    print(f"PSNR against the model's own images, in {where}: {psnr:.1f} dB")
    if viewer is not None and psnr > _VIEWER_CEILING:
        print("A web viewer's own rounding and cut-offs usually limit that to 35 to 42 dB.")
    return psnr


def to_dataset(run: Run) -> Similarity:
    """From the coordinates that the run trained in to its dataset's own."""
    transform = run.transform.double()
    return Similarity(transform[:, :3], run.scale * transform[:, 3], run.scale).inverse()


def _dataset_placement(run: Run, scene: Gaussians) -> tuple[Similarity, list[str]]:
    """The way back to the dataset's coordinates, and a header line if it has to stop short."""
    placement = to_dataset(run)
    points = placement.points(scene.means[:: max(1, len(scene) // 10_000)])
    centre = points.median(dim=0).values
    radius = float((points - centre).norm(dim=1).median())
    if radius == 0 or centre.abs().max() <= _FARTHEST * radius:
        return placement, []
    unit = 10 ** torch.tensor(radius, dtype=torch.float64).log10().floor()
    origin = (centre / unit).round() * unit
    text = " ".join(f"{value:.15g}" for value in origin.tolist())
    print(f"The scene is too far out for float32, so the file's origin is the dataset's {text}.")
    return replace(placement, shift=placement.shift - origin), [f"aa-gaussians origin {text}"]
