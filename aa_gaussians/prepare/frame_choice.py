"""Which frames of a video to keep: the sharpest of each stretch of the camera's movement."""

from __future__ import annotations

from typing import NamedTuple

import cv2
import numpy as np

MOST_FRAMES = 300
_FEW_FRAMES = 150
"""A video with no more distinct frames than this has none to spare."""
_STEP = 0.02
"""The movement between kept frames that is aimed for, as a share of the frame's longer side."""
_STILL, _JUMP = 3e-4, 0.1
_BLURRED = 0.35
"""A frame is blurred if it has less than this share of the sharpness on both sides of it."""
_TRACKING_SIDE = 240


class Measure(NamedTuple):
    sharpness: float
    movement: float  # since the last frame that moved, as a share of the longer side


class Meter:
    """Measures grey frames, given in order."""

    def __init__(self) -> None:
        self._previous: np.ndarray | None = None

    def __call__(self, grey: np.ndarray) -> Measure:
        sharpness = float(cv2.meanStdDev(cv2.Laplacian(grey, cv2.CV_16S))[1].item() ** 2)
        ratio = _TRACKING_SIDE / max(grey.shape)
        small = cv2.resize(grey, None, fx=ratio, fy=ratio, interpolation=cv2.INTER_AREA)
        movement = None if self._previous is None else _movement(self._previous, small)
        if movement is None or movement > _STILL:  # else let a slow movement add up
            self._previous = small
        return Measure(sharpness, movement or 0.0)


def _movement(before: np.ndarray, after: np.ndarray) -> float | None:
    corners = cv2.goodFeaturesToTrack(before, 60, 0.01, 8)
    if corners is None or before.shape != after.shape:
        return None
    moved, found, _ = cv2.calcOpticalFlowPyrLK(before, after, corners, corners.copy())
    if not found.any():
        return _JUMP
    shifts = np.linalg.norm(moved - corners, axis=2)[found > 0]
    # A camera that circles an object keeps it still in the frame, so half may not move.
    return min(float(np.quantile(shifts, 0.75)) / _TRACKING_SIDE, _JUMP)


def choose_frames(measures: list[Measure], count: int | None = None) -> list[int]:
    """At most `count` indices, in order. By default the count follows the movement."""
    sharpness, movement = np.array(measures).T
    moves = movement > _STILL
    travelled = np.cumsum(movement * moves)
    if moves.sum() < (count or _FEW_FRAMES):
        stretches = np.cumsum(moves)
    else:
        count = count or int(np.clip(travelled[-1] / _STEP, _FEW_FRAMES, MOST_FRAMES))
        stretches = np.minimum(travelled / travelled[-1] * count, count - 1).astype(int)
    groups = np.split(np.arange(len(measures)), np.flatnonzero(np.diff(stretches)) + 1)
    best = np.array([group[sharpness[group].argmax()] for group in groups])

    # A whole stretch may be blurred, as when the camera was jolted. Its neighbours cover for it.
    padded = np.pad(sharpness[best], 3, mode="reflect")
    around = np.lib.stride_tricks.sliding_window_view(padded, 3).max(axis=1)
    return best[sharpness[best] >= _BLURRED * np.minimum(around[:-4], around[4:])].tolist()
