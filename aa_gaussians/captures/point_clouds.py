"""Seed points from a PLY file."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import plyfile

from aa_gaussians.captures.image_files import CaptureError
from aa_gaussians.captures.listing import Points


def read_ply_points(path: Path) -> Points:
    try:
        vertices = plyfile.PlyData.read(path)["vertex"].data
        positions = np.column_stack([vertices[axis] for axis in "xyz"]).astype(np.float64)
    except (OSError, ValueError, KeyError, plyfile.PlyParseError) as error:
        raise CaptureError(f"{path} cannot be read as a point cloud: {error}") from error
    channels = ("red", "green", "blue")
    if not set(channels) <= set(vertices.dtype.names):
        return Points(positions, None, path.name)
    colours = np.column_stack([vertices[channel] for channel in channels])
    white = np.iinfo(colours.dtype).max if colours.dtype.kind == "u" else 1
    return Points(positions, colours / white, path.name)
