"""Whether photos show depth. Without it, a mapper may still report poses, and they mean nothing."""

from __future__ import annotations

import cv2
import numpy as np
from scipy.optimize import least_squares

from aa_gaussians.prepare.features import Features

_FLAT_PIXELS, _FLAT_SHARE = 1.5e-3, 0.9
"""A pair is flat if one homography puts this share of its matches within this of the size."""
_PAIRS_TO_JUDGE = 100


def share_with_parallax(features: Features) -> float | None:
    """Of the pairs that match, the share that show depth. None if no pair matches."""
    sizes = {key: still.size for key, still in zip(features.ids, features.stills, strict=True)}
    pairs, flat = list(features.matched_points()), []
    for first, second, here, there in pairs[:: max(1, len(pairs) // _PAIRS_TO_JUDGE)]:
        reach = max(1.5 / max(sizes[second]), _FLAT_PIXELS)
        misses = _misses(_centred(here, sizes[first]), _centred(there, sizes[second]), reach)
        flat.append(np.mean(misses < reach) >= _FLAT_SHARE)
    return 1 - float(np.mean(flat)) if flat else None


def _centred(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return (pixels - np.array(size) / 2) / max(size)


def _misses(here: np.ndarray, there: np.ndarray, reach: float) -> np.ndarray:
    """How far each match is from the best homography, seen through the best radial distortion.

    A lens's distortion would otherwise pass for depth when the camera turns on the spot.
    """
    start = cv2.findHomography(here, there, cv2.LMEDS)[0]
    if start is None:
        return np.full(len(here), np.inf)

    def gain(points: np.ndarray, terms: np.ndarray) -> np.ndarray:
        squared = np.square(points).sum(axis=1, keepdims=True)
        return 1 + squared * (terms[0] + squared * terms[1])

    def offsets(values: np.ndarray) -> np.ndarray:
        homography, terms = np.append(values[:8], 1).reshape(3, 3), values[8:]
        moved = np.hstack([here, gain(here, terms)]) @ homography.T
        return (moved[:, :2] / moved[:, 2:] * gain(there, terms) - there).ravel()

    guess = np.append(start.ravel()[:8], [0, 0])
    fit = least_squares(offsets, guess, loss="soft_l1", f_scale=reach, max_nfev=15)
    return np.linalg.norm(fit.fun.reshape(-1, 2), axis=1)
