"""The sky: found in the photos, and drawn by a dome of distant Gaussians.

A plain sky looks the same at any distance, so the photos alone would leave it among the buildings.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from scipy.spatial import KDTree

from aa_gaussians.gaussians import SH_C0, Gaussians
from aa_gaussians.training.outset.glimpses import Glimpse, Glimpses, evenly

_FIRST_VIEWS, _MOST_VIEWS = 24, 256
_MOST_CONTRAST = 10  # bytes
_WHITE, _DIMMEST_BLUE, _LEAST_BLUENESS = 190, 110, 20  # bytes
_MOST_POINTS = 0.3
"""Sky has next to no seed points in it: under this share of the photo's points per pixel."""
_HORIZON, _MOST_BELOW = -0.03, 0.02
"""A region is a wall if more than that share of it lies under that sine of the elevation."""
_LEAST_GLARE, _DIMMEST_WHITE = 1.3, 220
"""A sky has that many times the blue of all else, and if it is white, that byte. A ceiling is about
as bright as its room, which the exposure is set by."""
_LEAST_SHARE = 0.02
"""With less of the photos than this, it is a window or a lamp."""

_DISTANCE = 20  # times the scene's radius
_DOME_POINTS = 1500  # on a whole sphere
_LOWEST = -0.1  # the sine of the elevation down to which the dome reaches
_CLIPPED, _OVERBRIGHT = 0.96, 1.25  # a clipped sky stays white in a darker exposure


@dataclass(frozen=True)
class SkyFinder:
    """`points` are the capture's own, and `up` is a unit vector."""

    glimpses: Glimpses
    view_count: int
    points: np.ndarray | None
    up: np.ndarray

    def is_outdoors(self) -> bool:
        views = evenly(self.view_count, _FIRST_VIEWS)
        sky, walls = np.mean([self._sky_and_walls(view).mean(axis=(1, 2)) for view in views], 0)
        return bool(sky > max(_LEAST_SHARE, 2 * walls))

    def masks(self) -> dict[int, np.ndarray]:
        """Bool [H, W] at the size of a glimpse, for the views that show some sky."""
        masks = {v: self._sky_and_walls(v)[0].copy() for v in evenly(self.view_count, _MOST_VIEWS)}
        return {view: mask for view, mask in masks.items() if mask.any()}

    def share(self, masks: dict[int, np.ndarray]) -> float:
        """How much of the photos is sky, given their `masks`."""
        return float(sum(mask.mean() for mask in masks.values())) / min(
            self.view_count, _MOST_VIEWS
        )

    def _sky_and_walls(self, view: int) -> np.ndarray:
        """[2, H, W]: the pale, smooth regions at a photo's highest edge that are sky; the rest."""
        glimpse = self.glimpses(view)
        count, found = cv2.connectedComponents(_pale(glimpse).view(np.uint8), connectivity=4)
        regions = found.astype(np.intp)
        x, y = glimpse.viewmat[:2, :3] @ self.up
        edge = regions[0 if y < 0 else -1] if abs(y) >= abs(x) else regions[:, 0 if x < 0 else -1]
        on_top = np.bincount(edge, minlength=count) > 0
        on_top[0] = False

        at = np.nonzero(on_top[regions])
        labels, (red, _, blue) = regions[at], cv2.split(glimpse.rgb)
        areas = np.bincount(labels, minlength=count)
        below = _directions(glimpse, at) @ self.up < _HORIZON
        is_sky = on_top & (np.bincount(labels, below, count) <= _MOST_BELOW * areas)
        rest = (float(blue.sum()) - float(blue[at].sum())) / max(blue.size - len(labels), 1)
        reds, blues = (np.bincount(labels, it[at], count) / areas.clip(1) for it in (red, blue))
        is_sky &= blues > _LEAST_GLARE * rest
        is_sky &= (blues > _DIMMEST_WHITE) | (blues > reds + _LEAST_BLUENESS)
        if self.points is not None:
            _, rows, columns, _ = glimpse.project(self.points)
            hits = np.bincount(regions[rows, columns], minlength=count)
            is_sky &= hits <= _MOST_POINTS * len(rows) * areas / regions.size
        return np.stack([is_sky[regions], (on_top & ~is_sky)[regions]])

    def dome(self, masks: dict[int, np.ndarray], scene: np.ndarray) -> tuple[Gaussians, float]:
        """Gaussians far above the points `scene`, coloured as the nearest sky; and how far."""
        seen, tints = [], []
        for view, mask in masks.items():
            at = tuple(indices[::61] for indices in np.nonzero(mask))
            seen.append(_directions(self.glimpses(view), at))
            tints.append(self.glimpses(view).rgb[at] / 255)
        samples, directions = np.vstack(seen), _lattice(_DOME_POINTS)
        directions = directions[directions @ self.up > _LOWEST]
        nearest = KDTree(samples).query(directions, list(range(1, min(len(samples), 32) + 1)))[1]
        colours = torch.from_numpy(np.vstack(tints)[nearest].mean(axis=1)).float()
        colours[colours.amin(dim=1) > _CLIPPED] *= _OVERBRIGHT

        centre, count = np.median(scene, axis=0), len(directions)
        distance = _DISTANCE * float(np.quantile(np.linalg.norm(scene - centre, axis=1), 0.95))
        spacing = distance * math.sqrt(4 * math.pi / _DOME_POINTS)
        gaussians = Gaussians(
            means=torch.from_numpy(centre + distance * directions).float(),
            quats=torch.tensor([1.0, 0.0, 0.0, 0.0]).repeat(count, 1),
            scales=torch.full((count, 3), 0.75 * spacing),
            opacities=torch.full((count,), 0.98),
            sh=((colours - 0.5) / SH_C0)[:, None],
        )
        return gaussians, distance


def _pale(glimpse: Glimpse) -> np.ndarray:
    """Which pixels are smooth, white or blue, and at no measured depth."""
    red, green, blue = cv2.split(glimpse.rgb.astype(np.int16))
    white = (blue > _WHITE) & (blue >= np.maximum(red, green) - 4)
    clear = (blue > _DIMMEST_BLUE) & (blue > red + _LEAST_BLUENESS) & (blue >= green)
    pale = (glimpse.contrast < _MOST_CONTRAST) & (white | clear) & glimpse.valid
    return pale if glimpse.depth is None else pale & (glimpse.depth == 0)


def _directions(glimpse: Glimpse, pixels: tuple[np.ndarray, ...]) -> np.ndarray:
    rays = glimpse.rays(*pixels)
    return rays / np.linalg.norm(rays, axis=1, keepdims=True)


def _lattice(count: int) -> np.ndarray:
    """Unit vectors spread evenly over the sphere, by Fibonacci's spiral."""
    index = np.arange(count) + 0.5
    z, angle = 1 - 2 * index / count, math.pi * (1 + math.sqrt(5)) * index
    ring = np.sqrt(1 - z * z)
    return np.column_stack([ring * np.cos(angle), ring * np.sin(angle), z])
