"""Cameras and seed points that pose estimation threw far from the rest."""

from __future__ import annotations

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from aa_gaussians.captures.lengths import Sights

_APART = 10.0
"""Cameras with a gap of this many viewing distances between them are in separate groups."""
_SMALL_GROUP = 0.25
"""A group with a larger share of the cameras is a part of the capture, whatever it sees."""
_FEW_CELLS = 0.25
"""A stray has seed points in less than this share of the cells that a usual view has."""
_FAR, _BEYOND_PARALLAX = 20.0, 1000.0  # viewing distances from the nearest camera
_NEIGHBOURS, _LONELY = 8, 0.1
"""A far point is lonely if its eighth neighbour is further off than a tenth of the cameras'."""


def stray_cameras(sights: Sights, points: np.ndarray | None, distance: float) -> np.ndarray:
    """Which cameras are in a small group, far from the others, that sees next to nothing, [N].

    A distant overview or a telephoto shot stays, since the scene fills its frame.
    """
    groups = _groups(sights.positions, _APART * distance)
    sizes = np.bincount(groups)
    strays = np.zeros(len(groups), bool)
    main = groups == sizes.argmax()
    if main.all() or main.sum() < 3:
        return strays
    usual = 0.0 if points is None else _cells_seen(sights.only(main), points)
    for group in np.flatnonzero(sizes < min(_SMALL_GROUP * len(groups), int(sizes.max()))):
        members = groups == group
        if points is not None and usual:
            strays[members] = _cells_seen(sights.only(members), points) < _FEW_CELLS * usual
        elif sizes[group] < 3:  # too few to make a scene of their own
            widths = sights.windows[:, 2] - sights.windows[:, 0]
            gaps = KDTree(sights.positions[~members]).query(sights.positions[members])[0]
            strays[members] = gaps * widths[members] > _APART * distance * np.median(widths)
    # Sparse cameras along a road are all apart, and none is a stray.
    return strays if strays.mean() < _SMALL_GROUP else np.zeros_like(strays)


def stray_points(points: np.ndarray, cameras: np.ndarray, distance: float) -> np.ndarray:
    """Which points are too far to have been triangulated, or far and alone, [N].

    A lonely point starts as a Gaussian that covers the sky. A distant hillside has neighbours.
    """
    reach = np.linalg.norm(points - cameras[0], axis=1)
    doubtful = reach > _FAR * distance
    reach[doubtful] = KDTree(cameras).query(points[doubtful])[0]
    strays = reach > _BEYOND_PARALLAX * distance
    far = np.flatnonzero((reach > _FAR * distance) & ~strays)
    if len(far):
        around = points[reach > (1 - _LONELY) * _FAR * distance]
        gaps = KDTree(around).query(points[far], [_NEIGHBOURS + 1])[0][:, 0]
        strays[far] = gaps > _LONELY * reach[far]
    return strays


def _groups(positions: np.ndarray, gap: float) -> np.ndarray:
    """A label for each position, shared by all that steps shorter than about `gap` connect."""
    cells = np.round((positions - np.median(positions, axis=0)) / gap * 8)
    cells, cell_of = np.unique(cells, axis=0, return_inverse=True)
    first, second = KDTree(cells).query_pairs(8, output_type="ndarray").T
    links = coo_array((np.ones(len(first)), (first, second)), shape=(len(cells), len(cells)))
    return connected_components(links, directed=False)[1][cell_of.ravel()]


def _cells_seen(sights: Sights, points: np.ndarray) -> float:
    return float(np.median([len(cells) for cells in sights.seen(points)]))
