"""Starting a run from a splat file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from aa_gaussians.camera import Camera
from aa_gaussians.captures.capture import Capture
from aa_gaussians.captures.image_files import CaptureError
from aa_gaussians.captures.pyramid import block_means, composite, downscale_mask
from aa_gaussians.formats import SplatFileError, load
from aa_gaussians.formats.similarity import Similarity
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method
from aa_gaussians.native.sampling_rates import camera_table, sampling_rates
from aa_gaussians.rendering.passes import BLACK
from aa_gaussians.rendering.render import render
from aa_gaussians.training.baking import with_filter, without_filter

_DRAWN_VIEWS, _COMPARED_VIEWS, _COMPARED_SIDE = 24, 6, 64
_FEWEST_PIXELS = 16
_LEAST_LIKENESS = 0.3
"""Even a blurred scene, in its right place, correlates with the photos better than this."""


def start_from(
    path: Path, capture: Capture, cameras: Sequence[Camera], method: Method, sh_degree: int
) -> Gaussians:
    """The file's scene in the model's frame, ready for `method` to train from those cameras."""
    try:
        scene = load(path)
    except (SplatFileError, OSError) as error:
        raise CaptureError(f"init-from cannot be read: {error}") from error
    move = Similarity.to_model(capture.transform, capture.scale)
    if scene.origin is not None:
        move = replace(move, shift=move.points(torch.tensor(scene.origin, dtype=torch.float64)))
    scene = move(replace(scene, sh=scene.sh[:, : (sh_degree + 1) ** 2].contiguous(), origin=None))

    if _likeness(scene, capture) < _LEAST_LIKENESS:
        raise CaptureError(
            f"{path} does not look like the photos from their poses, so it is of another scene or "
            "in other coordinates. init-from needs the dataset's own, which `aa-gaussians export` "
            "writes by default and `ns-export` does not."
        )
    if scene.sampling_rates is not None and (scene.method or Method()).filter == method.filter:
        return replace(scene, method=method)
    return without_filter(
        with_filter(scene), method, sampling_rates(scene.means, camera_table(cameras))[0]
    )


def _likeness(scene: Gaussians, capture: Capture) -> float:
    """The median correlation of image and photo, where the scene is, in the views it fills most."""
    views, behind, drawn = capture.train_views, capture.background or BLACK, []
    for view in views[:: -(-len(views) // _DRAWN_VIEWS)]:
        level = max(min(view.camera.width, view.camera.height) // _COMPARED_SIDE, 1)
        drawn.append((view, level, render(scene, view.camera.scaled(1 / level), None, behind)))
    drawn.sort(key=lambda each: -float(each[2].alpha.mean()))
    found = []
    for view, level, image in drawn[:_COMPARED_VIEWS]:
        pixels, mask = view.read()
        photo = torch.from_numpy(block_means(composite(pixels, behind), level))
        covered = image.alpha > image.alpha.max() / 2
        if (kept := downscale_mask(mask, level)) is not None:
            covered &= torch.from_numpy(kept)
        if covered.sum() >= _FEWEST_PIXELS:
            pair = [each[covered].clamp(0, 1) for each in (image.rgb, photo)]
            centred = [(each - each.mean(dim=0)).flatten() for each in pair]
            found.append(torch.cosine_similarity(centred[0], centred[1], dim=0))
    return float(torch.stack(found).median()) if found else 0.0
