"""A photo's depth, from how it lines up with its neighbours.

Structure from motion leaves few points where few photos overlap, or on repeating patterns. Training
fills such gaps slowly, and as readily with fog before the camera as with a surface.
"""

from __future__ import annotations

import cv2
import numpy as np

from aa_gaussians.training.outset.glimpses import Glimpse

SMALLEST_SIDE = 64
_BEST_PARALLAX, _LEAST_PARALLAX, _MOST_PARALLAX = 0.15, 0.015, 0.8  # radians
_MOST_OFF_AXIS = 0.8  # radians
_FEWEST_PLANES, _PLANES_PER_PARTNER = 16, 24
_WINDOW = (7, 7)
_PIXELS_PER_PLANE = 1.2
_NOISE = 2.0  # a variance, in squared bytes
# Mean differences between patterns. A pixel that only one partner sees has a second match that
# counts as no worse than _HIDDEN, beyond half the best.
_NO_MATCH, _HIDDEN, _LEAST_LEAD = 60, 25, 4


def partners(poses: np.ndarray, view: int, depth: float, count: int) -> list[int]:
    """Views that see the same things from different sides. `poses` are camera to world."""
    position, axis = poses[view, :3, 3], poses[view, :3, 2]
    offsets = position + depth * axis - poses[:, :3, 3]
    distances = np.linalg.norm(offsets, axis=1) + 1e-12
    directions = offsets / distances[:, None]
    parallax = np.arccos((directions @ axis).clip(-1, 1))
    off_axis = np.arccos((directions * poses[:, :3, 2]).sum(axis=1).clip(-1, 1))
    costs = np.abs(np.log((parallax + 1e-6) / _BEST_PARALLAX)) + 3 * off_axis
    costs += 2 * np.abs(np.log(distances / depth))
    usable = (parallax > _LEAST_PARALLAX) & (parallax < _MOST_PARALLAX)
    usable &= off_axis < _MOST_OFF_AXIS
    chosen: list[int] = []
    while usable.any() and len(chosen) < count:
        chosen.append(int(np.where(usable, costs, np.inf).argmin()))
        usable[chosen[-1]] = False
        # What one side hides, or has out of view, the other side shows.
        sides = (directions - axis) / (parallax[:, None] + 1e-6)
        costs += 0.5 * sides @ sides[chosen[-1]]
    return chosen


def stereo_depth(glimpse: Glimpse, others: list[Glimpse], near: float, far: float) -> np.ndarray:
    """Depth [H, W] where one depth between `near` and `far` fits clearly best, and 0 elsewhere.

    The other photos are laid over this one as if the scene were a plane that faces it, at each of
    many depths. A pixel takes the depth at which two of them match it best.
    """
    # A pixel p at the depth 1 / n lands at turn @ p + n * shift in the other photo.
    to_ray = glimpse.viewmat[:3, :3].T @ np.linalg.inv(_from_indices(glimpse.K))
    matrices = [_from_indices(other.K) @ other.viewmat[:3] for other in others]
    turns = [matrix[:, :3] @ to_ray for matrix in matrices]
    shifts = [matrix @ np.append(glimpse.position, np.float64(1)) for matrix in matrices]
    baseline = np.median([np.linalg.norm(other.position - glimpse.position) for other in others])
    pixels = glimpse.K[0, 0] * baseline * (1 / near - 1 / far)
    most = _PLANES_PER_PARTNER * max(len(others), 4)
    count = int(np.clip(pixels / _PIXELS_PER_PLANE, _FEWEST_PLANES, most))
    nearness, spacing = np.linspace(1 / far, 1 / near, count, retstep=True)

    own, patterns = _pattern(glimpse), [_pattern(other) for other in others]
    costs = np.empty((count, *own.shape), np.uint8)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    for plane, cost in zip(nearness, costs, strict=True):
        best, second = np.full((2, *own.shape), _NO_MATCH, np.uint8)
        for pattern, turn, shift in zip(patterns, turns, shifts, strict=True):
            homography = turn + np.outer(plane * shift, (0, 0, 1))
            laid = cv2.warpPerspective(pattern, homography, own.shape[::-1], flags=flags)
            difference = cv2.blur(cv2.absdiff(own, laid), _WINDOW)
            second = cv2.min(second, cv2.max(best, difference))
            best = cv2.min(best, difference)
        cost[:] = cv2.blur(cv2.add(best, cv2.min(second, best // 2 + _HIDDEN)), (3, 3))
    place, clear = _least(costs)
    return np.where(clear, 1 / (nearness[0] + spacing * place), 0).astype(np.float32)


def _from_indices(K: np.ndarray) -> np.ndarray:
    """OpenCV has pixel centres at whole numbers."""
    return K - [[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]]


def _pattern(glimpse: Glimpse) -> np.ndarray:
    """The photo with its local brightness and contrast taken out, as exposures differ."""
    grey = glimpse.grey.astype(np.float32)
    detail = grey - cv2.blur(grey, _WINDOW)
    contrast = np.sqrt(np.abs(cv2.blur(detail * detail, _WINDOW)) + _NOISE)
    return (128 + 40 * detail / contrast).clip(0, 255).astype(np.uint8)


def _least(costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each pixel's costs [N, H, W] are least, between planes; and if no other comes near."""
    count, index = len(costs), np.arange(len(costs), dtype=np.uint16)[:, None, None]
    # Many times quicker than argmin along this axis.
    best = ((costs.astype(np.uint16) << 8 | index).min(axis=0) & 255)[None].astype(np.intp)

    def around(offset: int) -> np.ndarray:
        return (best + offset).clip(0, count - 1)

    before, least, after = (
        np.take_along_axis(costs, around(offset), 0)[0].astype(np.float32) for offset in (-1, 0, 1)
    )
    for offset in range(-3, 4):
        np.put_along_axis(costs, around(offset), 255, 0)
    clear = least + _LEAST_LEAD < 0.95 * costs.min(axis=0)
    clear &= (best[0] > 0) & (best[0] < count - 1)
    slope = np.maximum(np.maximum(before, after) - least, 1)
    return best[0] + (before - after) / (2 * slope), clear
