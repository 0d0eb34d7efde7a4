"""Decides how many samples a pixel needs, where a view is coarser than training ever saw."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from aa_gaussians.camera import MAX_SIDE, Camera
from aa_gaussians.gaussians import Gaussians

MOST_SUBPIXELS = 8
SAMPLE_BUDGET = 1 << 24
"""Sub-pixels in a frame. It caps the subdivision by image size alone, so motion causes no jump."""

_PROBES = 2048  # Gaussians that vote
_MARGIN = 1 / 8  # of the image's size; a vote fades out over this beyond the edge
_FINEST_VOTE = 0.7  # so that what is seen from close by does not outvote the rest
_RISE = (1.06, 1.16)  # a subdivision doubles as a pixel grows from this to this of what it resolves
_NEARLY = 0.88
"""From this share of 2, 4 or 8 on, that number is taken. It needs no resizing, so it is no slower,
and it makes 1/2, 1/4 and 1/8 of a training view exact."""
_LEAST_FRACTION = 4 / 3
"""Resizing from fewer samples than this blurs more than they gain. One step from 1 to here also
changes the image less than a step from 1 to 1.01 would."""

_copied = WeakTensorKeyDictionary()  # by a GPU scene's means: what its probes came from, and those


def samples_across(scene: Gaussians, camera: Camera) -> float:
    """How many samples to take along a pixel's side."""
    by_area = math.sqrt(SAMPLE_BUDGET / (camera.width * camera.height))
    affordable = min(by_area, MAX_SIDE / max(camera.width, camera.height), MOST_SUBPIXELS)
    doublings = int(math.log2(max(affordable, 1)))
    lowest = scene.sampling_rates if scene.lowest_rates is None else scene.lowest_rates
    if lowest is None or doublings == 0:
        return 1
    highest = lowest if scene.sampling_rates is None else scene.sampling_rates
    needed, typical = _coarseness(_probes(scene.means, lowest, highest), camera, 2**doublings)
    start, end = _RISE
    risen = (min(max((needed / 2**n - start) / (end - start), 0), 1) for n in range(doublings))
    # No denser than a typical training view, so that any zoom costs about what that does.
    samples = min(2 ** sum(risen), typical)
    if samples < _LEAST_FRACTION:
        return 1
    whole = 2 ** math.ceil(math.log2(samples))
    return whole if samples >= _NEARLY * whole else samples


def _probes(*tensors: Tensor) -> np.ndarray:
    """Means and rates as [5, about _PROBES]. A GPU's are kept, as each copy waits for it."""
    means = tensors[0]
    if not means.is_cuda or any(each.is_inference() for each in tensors):  # which has no version
        return _sampled(tensors)
    source = [(each.data_ptr(), each._version) for each in tensors]
    if _copied.get(means, (None,))[0] != source:
        # The rates are held, so that no other tensor can take their address.
        _copied[means] = source, _sampled(tensors), tensors[1:]
    return _copied[means][1]


def _sampled(tensors: tuple[Tensor, ...]) -> np.ndarray:
    stride = max(len(tensors[0]) // _PROBES, 1)
    means, *rates = (each.detach()[::stride] for each in tensors)
    return torch.vstack([means.T, *rates]).numpy(force=True)


@np.errstate(all="ignore")
def _coarseness(probes: np.ndarray, camera: Camera, most: int) -> tuple[float, float]:
    """A pixel's size in pixels of the coarsest training view, and of a typical one."""
    viewmat, K = camera.viewmat.numpy(force=True), camera.K.numpy(force=True)
    points = viewmat[:3, :3] @ probes[:3] + viewmat[:3, 3:]
    if camera.projection == "pinhole":
        depth = points[2]
        size = np.array([[camera.width], [camera.height]], np.float32)
        places = K[:2] / size @ points / depth
        across, down = (1 + (0.5 - np.abs(places - 0.5)) / _MARGIN).clip(0, 1)
        weights = across * down
    else:
        depth = np.linalg.norm(points, axis=0)
        weights = np.ones_like(depth)
    lowest, highest = probes[3:] * (depth / max(K[0, 0], K[1, 1]))
    votes = np.stack([lowest, np.fmax(np.sqrt(lowest * highest), lowest)])
    usable = (depth > camera.near) & np.isfinite(lowest + weights)
    weights = np.where(usable, weights, 0)
    votes = np.fmin(np.fmax(votes, _FINEST_VOTE), most)  # which also replaces NaN
    # The mean of the squares, so that a view gets as many samples as its parts ask for in all.
    needed, typical = np.sqrt(votes**2 @ weights / (weights.sum() + 1e-3))
    return float(needed), float(typical)
