"""Camera poses and seed points from matched features."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pycolmap

from aa_gaussians.prepare import mappers
from aa_gaussians.prepare.features import Features
from aa_gaussians.prepare.pairs import in_sequence, most_alike

_VIDEO_GAPS, _PHOTO_GAPS = (1, 2, 4, 8), (1, 2)
_ALIKE_IN_VIDEO, _ALIKE_IN_PHOTOS, _ALIKE_ON_RETRY = 4, 8, 25
_NEARLY_ALL = 0.98
_MOST_PAIRS = 0.8
"""A tenth of the pairs may match falsely, as on a woven mat, and so agree with no poses."""
_OFF_LINE = 0.005
"""Radians by which a match may miss the plane through its two cameras."""


class Solution(NamedTuple):
    models: list[pycolmap.Reconstruction]  # groups of photos that fit together, the largest first
    placed: set[int]  # the photos of the largest
    agreeing: int  # pairs of those whose matches fit their poses
    pairs: int

    @property
    def is_consistent(self) -> bool:
        return self.agreeing >= _MOST_PAIRS * self.pairs


def match_likely_pairs(features: Features, is_video: bool) -> None:
    """Neighbours in time, and the photos that look most alike, which closes loops and cuts."""
    count = len(features.stills)
    pairs = in_sequence(count, _VIDEO_GAPS if is_video else _PHOTO_GAPS)
    each = _ALIKE_IN_VIDEO if is_video else _ALIKE_IN_PHOTOS
    features.match(pairs | most_alike(features.likeness, range(count), each, pairs), "Matching")


def reconstruct(features: Features) -> Solution:
    """Tries slower ways only while photos are left over, or the poses contradict the matches."""

    def better(best: Solution, models: list[pycolmap.Reconstruction]) -> Solution:
        return max(best, judged(models, features), key=lambda solution: solution.agreeing)

    def is_whole(solution: Solution) -> bool:
        return len(solution.placed) >= _NEARLY_ALL * len(features.ids)

    best = judged(mappers.all_at_once(features), features)
    if not is_whole(best):
        left = [index for index, key in enumerate(features.ids) if key not in best.placed]
        if pairs := most_alike(features.likeness, left, _ALIKE_ON_RETRY, features.tried):
            features.match(pairs, f"Matching the other {len(left)} more widely")
            best = better(judged(best.models, features), mappers.all_at_once(features))
    if not (is_whole(best) and best.is_consistent):
        best = better(best, mappers.one_by_one(features))
    return best


def judged(models: list[pycolmap.Reconstruction], features: Features) -> Solution:
    """A model with two parts wrongly joined has a small error, as it drops what contradicts it."""
    placed = set(models[0].reg_image_ids()) if models else set()
    verdicts = [
        _agree(models[0].image(first), models[0].image(second), here, there)
        for first, second, here, there in features.matched_points()
        if first in placed and second in placed
    ]
    return Solution(models, placed, sum(verdicts), len(verdicts))


def _agree(
    first: pycolmap.Image, second: pycolmap.Image, here: np.ndarray, there: np.ndarray
) -> bool:
    def rays(image: pycolmap.Image, pixels: np.ndarray) -> np.ndarray:
        assert image.camera is not None  # a model's images have one
        own = np.column_stack([image.camera.cam_from_img(pixels), np.ones(len(pixels))])
        return own @ image.cam_from_world().rotation.matrix() / np.linalg.norm(own, axis=1)[:, None]

    normals = np.cross(second.projection_center() - first.projection_center(), rays(first, here))
    misses = np.abs((normals * rays(second, there)).sum(axis=1))
    return bool(np.mean(misses <= _OFF_LINE * np.linalg.norm(normals, axis=1)) > 0.5)
