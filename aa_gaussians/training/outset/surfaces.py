"""Seed points on the surfaces that the photos show, from measured depth or from stereo."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import cv2
import numpy as np
import torch

from aa_gaussians.camera import Camera
from aa_gaussians.training.initialise import camera_to_world
from aa_gaussians.training.outset import stereo
from aa_gaussians.training.outset.glimpses import Glimpse, Glimpses, evenly

_FEWEST_ANCHORS, _MOST_ANCHORS, _VIEWS_PER_ANCHOR = 40, 64, 12
_CANDIDATES = 4  # pixels tried for each seed that is wanted
_AGREES, _SEES_PAST = 0.015, 1.1  # of a point's depth in another photo
_PLAIN, _MOST_CONTRAST = 12, 48  # bytes. Detail needs more seeds, but a plain surface needs some.
_FEWEST_IN_VIEW = 30
_LEAST_AGREEMENT = 0.25
"""Of the measured points that another depth map shows, this share must lie at its depth."""

Depths = dict[int, np.ndarray]
"""By view: [H, W] at the size of its glimpse, and 0 where the depth is not known."""


@dataclass(frozen=True)
class Surfaces:
    """`points` are the capture's own, and `distance` is a usual depth."""

    cameras: Sequence[Camera]
    glimpses: Glimpses
    points: np.ndarray | None
    distance: float

    def anchors(self, views: Sequence[int]) -> list[int]:
        """Those of the views that give seeds."""
        most = min(max(len(views) // _VIEWS_PER_ANCHOR, _FEWEST_ANCHORS), _MOST_ANCHORS)
        return [views[index] for index in evenly(len(views), most)]

    def measured(self, views: Sequence[int]) -> Depths:
        glimpses = {view: self.glimpses(view) for view in self.anchors(views)}
        return {view: it.depth * it.valid for view, it in glimpses.items() if it.depth is not None}

    def by_stereo(self, sky: dict[int, np.ndarray]) -> Depths:
        poses, jobs = camera_to_world(self.cameras).numpy(), {}
        # Few photos are far apart, so less of each is seen in any one other.
        count = 6 if len(poses) <= _FEWEST_ANCHORS else 4
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for view in self.anchors(range(len(poses))):
                glimpse = self.glimpses(view)
                near, usual, far = self._depth_range(glimpse)
                others = list(map(self.glimpses, stereo.partners(poses, view, usual, count)))
                if others and min(glimpse.valid.shape) >= stereo.SMALLEST_SIDE:
                    jobs[view] = pool.submit(stereo.stereo_depth, glimpse, others, near, far)
        depths = {view: job.result() * self.glimpses(view).valid for view, job in jobs.items()}
        for view in depths.keys() & sky.keys():  # a roof's edge matches in the sky beside it too
            depths[view][cv2.dilate(sky[view].view(np.uint8), np.ones((7, 7))) > 0] = 0
        return depths

    def _depth_range(self, glimpse: Glimpse) -> np.ndarray:
        """The least depth to look at, the usual one and the greatest."""
        seen = () if self.points is None else glimpse.project(self.points)[3]
        if len(seen) < _FEWEST_IN_VIEW:
            return self.distance * np.array([0.3, 1, 30])
        return np.quantile(seen, [0.01, 0.5, 0.99]) * [0.7, 1, 3]

    def are_consistent(self, depths: Depths) -> bool:
        """Whether the maps show the same surfaces, and would no better in another unit."""

        def agreement(unit: float) -> tuple[float, float]:
            scaled = {view: unit * depth for view, depth in depths.items()}
            points = self._samples(scaled, 10_000, np.random.default_rng(0))[0]
            agree, _, shown = self._votes(points, scaled, 2 * _AGREES)
            return int(agree.sum()) - len(points), (agree > 1).sum() / max((shown > 1).sum(), 1)

        (votes, share), smaller, larger = map(agreement, (1.0, 0.8, 1.25))
        return share > _LEAST_AGREEMENT and votes >= max(smaller[0], larger[0])

    def seeds(self, depths: Depths, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Up to `count` points on which two photos agree, and their colours in [0, 1]."""
        random = np.random.default_rng(seed)
        points, colours, contrast = self._samples(depths, _CANDIDATES * count, random)
        agree, deny, _ = self._votes(points, depths, _AGREES)
        good = np.flatnonzero((agree > 1) & (2 * deny < agree))
        # What many photos show has been drawn from each of them.
        wish = (contrast[good, 0].clip(max=_MOST_CONTRAST) + _PLAIN) / np.sqrt(agree[good])
        kept = good[np.argsort(random.exponential(size=len(good)) / wish)[:count]]
        return points[kept], colours[kept]

    def _samples(self, depths: Depths, count: int, random: np.random.Generator) -> list[np.ndarray]:
        """The places, colours and contrasts of those among `count` pixels that have a depth."""
        found = [np.zeros((0, 7))]
        for view, depth in depths.items():
            glimpse = self.glimpses(view)
            chance = count / len(depths) / max(glimpse.valid.sum(), 1)
            at = np.nonzero((random.random(depth.shape) < chance) & (depth > 0))
            points = glimpse.position + glimpse.rays(*at) * depth[at][:, None]
            found.append(np.column_stack([points, glimpse.rgb[at] / 255, glimpse.contrast[at]]))
        return np.split(np.vstack(found).astype(np.float32), [3, 6], axis=1)

    def _votes(self, points: np.ndarray, depths: Depths, tolerance: float) -> np.ndarray:
        """[3, N]: how many maps have a surface at each point, see past it, and cover it at all."""
        votes = np.zeros((3, len(points)), np.int16)
        for view, depth in depths.items():
            seen, rows, columns, z = self.glimpses(view).project(points)
            there = depth[rows, columns]
            votes[:, seen] += [np.abs(there - z) < tolerance * z, there > _SEES_PAST * z, there > 0]
        return votes
