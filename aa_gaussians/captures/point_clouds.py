"""Seed points from a PLY file."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from aa_gaussians.captures.image_files import CaptureError
from aa_gaussians.captures.listing import Points
from aa_gaussians.formats.ply import read_vertices
from aa_gaussians.gaussians import SH_C0

_SPLAT_CHANNELS = ("f_dc_0", "f_dc_1", "f_dc_2")
_CHANNELS = (
    ("red", "green", "blue"),
    ("diffuse_red", "diffuse_green", "diffuse_blue"),
    ("r", "g", "b"),
    _SPLAT_CHANNELS,
)


def read_ply_points(path: Path) -> Points:
    try:
        vertices = read_vertices(path)
        positions = np.column_stack([vertices[axis] for axis in "xyz"]).astype(np.float64)
    except (OSError, ValueError, KeyError) as error:
        raise CaptureError(f"{path} cannot be read as a point cloud: {error}") from error
    return Points(positions, _colours(vertices), path.name)


def _colours(vertices: np.ndarray) -> np.ndarray | None:
    found = (names for names in _CHANNELS if set(names) <= set(vertices.dtype.names or ()))
    if (names := next(found, None)) is None:
        return None
    values = np.nan_to_num(np.column_stack([vertices[name] for name in names]))
    if names == _SPLAT_CHANNELS:
        return (0.5 + SH_C0 * values.astype(np.float64)).clip(0, 1)
    # The type does not tell what white is: tools write 0 to 255 as floats, and as wider integers.
    most = values.max(initial=0)
    white = 1 if values.dtype.kind == "f" and most < 2 else 255 if most <= 255 else 65535
    return (values / white).clip(0, 1)
