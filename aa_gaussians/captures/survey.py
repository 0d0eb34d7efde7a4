"""A listing's seed points and viewing distance, once its strays are set aside."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from aa_gaussians.captures.lengths import Sights
from aa_gaussians.captures.listing import Note, Points, counted
from aa_gaussians.captures.strays import stray_cameras, stray_points


@dataclass(frozen=True)
class Survey:
    """All in the listing's coordinates."""

    points: Points | None
    distance: float
    strays: np.ndarray  # bool for each camera
    notes: list[Note]


def survey(sights: Sights, read_points: Callable[[], Points | Note]) -> Survey:
    found = read_points()
    if isinstance(found, Points):
        total = len(found.positions)
        found = found.only(np.isfinite(found.positions).all(axis=1))
        if not len(found.positions):
            found = Note(f"Seed points: {found.source} has none", warning=True)
        elif not any(map(len, sights.seen(found.positions))):
            found = Note(
                f"Seed points: no camera faces any in {found.source}, so they are not used. Either "
                "they are in other coordinates, or the poses are: a transform_matrix is camera to "
                "world, and its camera looks along -z",
                warning=True,
            )
    cloud = found.positions if isinstance(found, Points) else None
    distance = sights.distance(cloud)
    strays = stray_cameras(sights, cloud, distance)
    if strays.any():
        sights = sights.only(~strays)
        distance = sights.distance(cloud)
    if isinstance(found, Note):
        return Survey(None, distance, strays, [found])

    far = stray_points(found.positions, sights.positions, distance)
    points = found.only(~far)
    notes = [Note(f"Seed points: {len(points.positions):,} from {points.source}")]
    if far.any():
        example = ", ".join(f"{value:.4g}" for value in found.positions[far][0])
        text = f"Left out {counted(far.sum(), 'stray seed point')} far from every camera"
        notes.append(Note(f"{text}, such as the one at ({example})", warning=True))
        distance = sights.distance(points.positions)
    if broken := total - len(found.positions):
        notes.append(Note(f"Left out {counted(broken, 'seed point')} with no finite place", True))
    return Survey(points if len(points.positions) else None, distance, strays, notes)
