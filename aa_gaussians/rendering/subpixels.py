"""Decides where a view is coarser than training ever saw, and how finely to subdivide it there."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from aa_gaussians.camera import Camera
from aa_gaussians.gaussians import Gaussians

MOST_SUBPIXELS = 8
SAMPLE_BUDGET = 1 << 24
"""Sub-pixels in a frame. It caps the subdivision by image size alone, so motion causes no jump."""

_PROBES = 2048  # Gaussians that vote
_CELLS = 8  # along each side of the image; the votes are interpolated between their corners
_FADE = (1.06, 1.16)  # a subdivision doubles as a pixel grows from this to this of what it resolves
_FINEST_VOTE = -0.5  # in octaves, so that what is seen from close by does not outvote the rest
_ABOVE, _BELOW = (0.3, 0.6), (0.6, 0.9)
"""Each subdivision in a frame costs a pass, and those on either side of a fade are about as good.
So a part of the image goes its own way only as its need gets this many octaves from the whole's.
Too many sub-pixels do less harm than too few."""


def plan(scene: Gaussians, camera: Camera) -> list[tuple[int, Tensor | None]]:
    """Each needed subdivision, with its share of each pixel: [H, W], [1, 1] or None for all."""
    rates = scene.sampling_rates if scene.lowest_rates is None else scene.lowest_rates
    affordable = math.sqrt(SAMPLE_BUDGET / (camera.width * camera.height))
    top = int(math.log2(min(max(affordable, 1), MOST_SUBPIXELS)))
    if rates is None or top == 0:
        return [(1, None)]
    stride = max(len(scene) // _PROBES, 1)
    means, rates = scene.means[::stride], rates[::stride]
    levels = _levels(means.numpy(force=True), rates.numpy(force=True), camera, top)
    low, high = math.floor(levels.min()), math.ceil(levels.max())
    if low == high:
        return [(1 << low, None)]
    corners = torch.from_numpy(levels).to(scene.means)[None, None]
    size = (camera.height, camera.width) if np.ptp(levels) else (1, 1)
    smooth = interpolate(corners, size, mode="bilinear", align_corners=True)[0, 0]
    return [(1 << k, (1 - (smooth - k).abs()).clamp_min(0)) for k in range(low, high + 1)]


def _ramp(x: np.ndarray, start: float, end: float) -> np.ndarray:
    return ((x - start) / (end - start)).clip(0, 1)


@np.errstate(all="ignore")
def _levels(means: np.ndarray, rates: np.ndarray, camera: Camera, top: int) -> np.ndarray:
    """log2 of the subdivision at the cells' corners. Every step is continuous in the camera."""
    viewmat, K = camera.viewmat.numpy(force=True), camera.K.numpy(force=True)
    points = viewmat[:3, :3] @ means.T + viewmat[:3, 3:]
    pinhole = camera.projection == "pinhole"
    depth = points[2] if pinhole else np.linalg.norm(points, axis=0)
    coarseness = rates * depth / max(K[0, 0], K[1, 1])
    usable = (depth > camera.near) & np.isfinite(coarseness)
    if not (usable & (coarseness > _FADE[0])).any():
        return np.zeros((1, 1))
    points = points[:, usable]
    octaves = np.log2(coarseness[usable].clip(2**_FINEST_VOTE, 2**top))

    if pinhole:
        x, y = (K[:2] @ points / points[2]) * [[_CELLS / camera.width], [_CELLS / camera.height]]
        corners = np.arange(_CELLS + 1, dtype=np.float32)[:, None]
        across, down = (np.fmax(1 - np.abs(t - corners), 0) for t in (x, y))  # drops NaN
    else:
        across = down = np.ones((1, len(octaves)))
    weight, total = down @ across.T, (down * octaves) @ across.T
    whole = total.sum() / (weight.sum() + 1e-3)
    apart = (total - whole * weight) / (weight + 1)  # with few probes, a corner follows the whole
    local = whole + apart * (_ramp(apart, *_ABOVE) + _ramp(-apart, *_BELOW))
    return _ramp(2 ** (local - np.arange(top)[:, None, None]), *_FADE).sum(axis=0)
