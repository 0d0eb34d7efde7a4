"""SuperSplat's .compressed.ply: 16 bytes a Gaussian, within bounds kept for each 256 of them."""

from __future__ import annotations

import math

import numpy as np

from aa_gaussians.formats.common import gaussians_from, with_largest
from aa_gaussians.gaussians import SH_C0, Gaussians
from aa_gaussians.method import Method

_CHUNK = 256


def unpack_compressed(tables: dict[str, np.ndarray], method: Method | None) -> Gaussians:
    """The scene in a PLY's `chunk`, `vertex` and optional `sh` elements."""
    vertices, chunks = tables["vertex"], tables.get("chunk")
    count = len(vertices)
    if chunks is None or len(chunks) * _CHUNK < count:
        raise ValueError("it is a compressed PLY with too few chunks for its vertices")

    def fractions(name: str, *widths: int) -> np.ndarray:
        """The bit fields of a word, from the top, each scaled to [0, 1]."""
        words = vertices[name].astype(np.uint32)
        fields = [
            (words >> sum(widths[i + 1 :]) & (1 << bits) - 1).astype(np.float32) / ((1 << bits) - 1)
            for i, bits in enumerate(widths)
        ]
        return np.stack(fields, axis=1)

    def within_bounds(fraction: np.ndarray, *axes: str) -> np.ndarray:
        low, high = (
            np.stack([chunks[f"{end}_{axis}"] for axis in axes], 1).repeat(_CHUNK, 0)[:count]
            for end in ("min", "max")
        )
        return low + (high - low) * fraction

    rotation, rgba = (
        fractions("packed_rotation", 2, 10, 10, 10),
        fractions("packed_color", *[8] * 4),
    )
    colours = rgba[:, :3]
    if "min_r" in (chunks.dtype.names or ()):
        colours = within_bounds(colours, "r", "g", "b")
    sh = (colours[:, None] - 0.5) / SH_C0
    if "sh" in tables:
        width = len(tables["sh"].dtype.names or ())
        if width not in (9, 24, 45) or len(tables["sh"]) != count:
            raise ValueError("its sh element does not hold degree 1 to 3 for each vertex")
        codes = np.stack([tables["sh"][f"f_rest_{i}"] for i in range(width)], axis=1)
        levels = np.r_[0, np.arange(1.5, 255) / 256, 1].astype(np.float32) * 8 - 4
        rest = levels[codes.astype(np.uint8)].reshape(count, 3, width // 3)
        sh = np.concatenate([sh, rest.transpose(0, 2, 1)], axis=1)
    scales = within_bounds(fractions("packed_scale", 11, 10, 11), "scale_x", "scale_y", "scale_z")
    return gaussians_from(
        method,
        means=within_bounds(fractions("packed_position", 11, 10, 11), "x", "y", "z"),
        quats=with_largest((rotation[:, 1:] - 0.5) * math.sqrt(2), np.rint(rotation[:, 0] * 3)),
        scales=np.exp(scales),
        opacities=rgba[:, 3],
        sh=sh,
    )
