"""How the coordinates of a COLMAP model relate to those of a listing that was made from it."""

from __future__ import annotations

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from aa_gaussians.captures.colmap import poses_of
from aa_gaussians.captures.colmap_files import ColmapImage
from aa_gaussians.captures.listing import Entry

UNRECORDED_SWAP = np.array([[0.0, 1, 0, 0], [1, 0, 0, 0], [0, 0, -1, 0], [0, 0, 0, 1]])
"""What ns-process-data did to a COLMAP model before it began to record `applied_transform`."""
_ROUNDING = 1e-4
_AGREEMENT = 0.02
"""Two sets of cameras are the same if most agree to this share of their spread."""


def similarity_between(images: list[ColmapImage], entries: list[Entry]) -> np.ndarray | None:
    """The [4, 4] that takes the model's cameras to the listed ones, if any does.

    Photos may have been renamed since, so the poses themselves come first, then names, then order.
    """
    poses = zip((image.name.replace("\\", "/") for image in images), poses_of(images), strict=True)
    by_name = {name: pose for name, pose in poses if np.isfinite(pose).all()}
    listed = {entry.path: entry.pose() for entry in entries if entry.path.is_file()}
    if min(len(by_name), len(listed)) < 3:
        return None
    theirs = np.array([by_name[name] for name in sorted(by_name)])
    ours = np.array([listed[path] for path in sorted(listed)])
    for known in (np.eye(4), UNRECORDED_SWAP):
        gaps = KDTree((known @ theirs).reshape(-1, 16)).query(ours.reshape(-1, 16))[0]
        if np.median(gaps) < _ROUNDING * (1 + _spread(ours[:, :3, 3])):
            return known

    pairs = []
    for path, pose in listed.items():
        endings = ("/".join(path.parts[-count:]) for count in (3, 2, 1))
        if name := next((name for name in endings if name in by_name), None):
            pairs.append((by_name[name], pose))
    found = _fitted(*np.array(pairs).swapaxes(0, 1)) if len(pairs) >= 3 else None
    return _fitted(theirs, ours) if found is None and len(theirs) == len(ours) else found


def _fitted(theirs: np.ndarray, ours: np.ndarray) -> np.ndarray | None:
    """From pairs of poses, by medians throughout, so that a stray camera changes nothing."""
    turns = ours[:, :3, :3] @ theirs[:, :3, :3].swapaxes(1, 2)
    turn = np.median(turns, axis=0)
    if np.linalg.det(turn) < 0.9:  # the cameras disagree, or are mirrored
        return None
    rotation = Rotation.from_matrix(turn).as_matrix()
    source, target = theirs[:, :3, 3] @ rotation.T, ours[:, :3, 3]
    before, after = _spread(source), _spread(target)
    if not before:
        return None
    shifts = target - source * after / before
    shift = np.median(shifts, axis=0)
    if np.median(np.linalg.norm(shifts - shift, axis=1)) > _AGREEMENT * after:
        return None
    return np.vstack([np.column_stack([rotation * after / before, shift]), [0, 0, 0, 1]])


def _spread(places: np.ndarray) -> float:
    others = np.roll(places, len(places) // 2, axis=0)
    return float(np.median(np.linalg.norm(places - others, axis=1)))
