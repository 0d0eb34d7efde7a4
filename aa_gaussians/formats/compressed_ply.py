"""SuperSplat's .compressed.ply: 16 bytes a Gaussian, within bounds kept for each 256 of them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np
from numpy.lib.recfunctions import unstructured_to_structured
from plyfile import PlyData, PlyElement

from aa_gaussians.formats.comments import comments_of
from aa_gaussians.formats.common import (
    CACHED_ROWS,
    gaussians_from,
    log_sizes,
    remoteness,
    to_bytes,
    unit_quats,
    with_largest,
    without_largest,
)
from aa_gaussians.formats.ranges import Ranges
from aa_gaussians.gaussians import SH_C0, Gaussians, morton_order

_CHUNK = 256
_SHELLS = 2.0 ** np.arange(2, 20, 2)
_BITS = {
    "packed_position": (11, 10, 11),
    "packed_rotation": (2, 10, 10, 10),
    "packed_scale": (11, 10, 11),
    "packed_color": (8, 8, 8, 8),
}
"""The widths of each word's fields, from its top."""
_POSITION, _SCALE, _COLOUR = ("x", "y", "z"), ("scale_x", "scale_y", "scale_z"), ("r", "g", "b")

COMPRESSED_RANGES = Ranges(higher=(-4, 4))


def write_compressed_ply(scene: Gaussians, stream: BinaryIO) -> None:
    """Neighbours share a chunk, so the Gaussians come back in another order."""
    order = _chunk_order(scene)
    starts = np.arange(0, len(order), _CHUNK)
    bounds: dict[str, np.ndarray] = {}

    def within_bounds(values: np.ndarray, axes: tuple[str, ...]) -> np.ndarray:
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        for end, table in (("min", low), ("max", high)):
            bounds.update(zip([f"{end}_{axis}" for axis in axes], table.T, strict=True))
        span = np.where(high > low, high - low, 1)
        return (values - _for_each(low, len(order))) / _for_each(span, len(order))

    sh = scene.sh.numpy()
    three, largest = without_largest(unit_quats(scene.quats.numpy()[order]))
    fractions: dict[str, Iterable[np.ndarray]] = {
        "packed_position": within_bounds(scene.means.numpy()[order], _POSITION).T,
        "packed_rotation": [largest / 3, *(three.T / math.sqrt(2) + 0.5)],
        "packed_scale": within_bounds(log_sizes(scene.scales.numpy()[order]), _SCALE).T,
        "packed_color": [
            *within_bounds(SH_C0 * sh[order, 0] + 0.5, _COLOUR).T,
            scene.opacities.numpy()[order],
        ],
    }
    vertices = np.zeros(len(order), [(name, "<u4") for name in _BITS])
    for name, widths in _BITS.items():
        for fraction, bits in zip(fractions[name], widths, strict=True):
            field = np.rint(fraction * ((1 << bits) - 1)).astype(np.uint32)
            vertices[name] = vertices[name] << bits | field
    tables = {
        "chunk": np.rec.fromarrays(list(bounds.values()), [(name, "<f4") for name in bounds]),
        "vertex": vertices,
    }
    if scene.sh_degree:
        tables["sh"] = _pack_higher(sh, order)
    elements = [PlyElement.describe(rows, name) for name, rows in tables.items()]
    PlyData(elements, byte_order="<", comments=comments_of(scene)).write(stream)


def _chunk_order(scene: Gaussians) -> np.ndarray:
    """Morton order within shells around the scene, each of them a whole number of chunks.

    Positions are rounded to a thousandth of their chunk's width, so one Gaussian of the sky would
    blur all the near ones that shared its chunk. The faintest Gaussians of the next shell within
    fill a shell's last chunk.
    """
    if not len(scene):
        return np.arange(0)
    order = morton_order(scene.means).numpy()
    shells = _SHELLS.searchsorted(remoteness(scene.means.numpy()))
    outward = (2 * shells - scene.opacities.numpy())[order].argsort(kind="stable")
    ends = np.bincount(shells).cumsum()[:-1] // _CHUNK * _CHUNK
    return order[np.concatenate([np.sort(shell) for shell in np.split(outward, ends)])]


def _pack_higher(sh: np.ndarray, order: np.ndarray) -> np.ndarray:
    codes = np.empty((len(order), 3 * (sh.shape[1] - 1)), np.uint8)
    # Zero lies midway between two codes. Rounding every zero one way would tint the whole scene.
    middle = np.random.default_rng(0).choice([127.499, 127.501], (CACHED_ROWS, codes.shape[1]))
    middle = middle.astype(np.float32)
    for start in range(0, len(order), CACHED_ROWS):
        rows = order[start : start + CACHED_ROWS]
        by_channel = sh[rows, 1:].transpose(0, 2, 1).reshape(len(rows), -1)
        codes[start : start + len(rows)] = to_bytes(by_channel * 32 + middle[: len(rows)])
    return unstructured_to_structured(codes, names=[f"f_rest_{i}" for i in range(codes.shape[1])])


def _for_each(chunks: np.ndarray, count: int) -> np.ndarray:
    return chunks.repeat(_CHUNK, axis=0)[:count]


def unpack_compressed(tables: dict[str, np.ndarray]) -> Gaussians:
    """The scene in a PLY's `chunk`, `vertex` and optional `sh` elements."""
    vertices, chunks = tables["vertex"], tables.get("chunk")
    count = len(vertices)
    if chunks is None or len(chunks) * _CHUNK < count:
        raise ValueError("it is a compressed PLY with too few chunks for its vertices")

    def fractions(name: str) -> np.ndarray:
        """The bit fields of a word, from the top, each scaled to [0, 1]."""
        words, widths = vertices[name].astype(np.uint32), _BITS[name]
        fields = [
            (words >> sum(widths[i + 1 :]) & (1 << bits) - 1).astype(np.float32) / ((1 << bits) - 1)
            for i, bits in enumerate(widths)
        ]
        return np.stack(fields, axis=1)

    def within_bounds(fraction: np.ndarray, axes: tuple[str, ...]) -> np.ndarray:
        low, high = (
            _for_each(np.stack([chunks[f"{end}_{axis}"] for axis in axes], 1), count)
            for end in ("min", "max")
        )
        return low + (high - low) * fraction

    rotation, rgba = fractions("packed_rotation"), fractions("packed_color")
    colours = rgba[:, :3]
    if "min_r" in (chunks.dtype.names or ()):
        colours = within_bounds(colours, _COLOUR)
    sh = (colours[:, None] - 0.5) / SH_C0
    if "sh" in tables:
        width = len(tables["sh"].dtype.names or ())
        if width not in (9, 24, 45) or len(tables["sh"]) != count:
            raise ValueError("its sh element does not hold degree 1 to 3 for each vertex")
        codes = np.stack([tables["sh"][f"f_rest_{i}"] for i in range(width)], axis=1)
        levels = np.r_[0, np.arange(1.5, 255) / 256, 1].astype(np.float32) * 8 - 4
        rest = levels[codes.astype(np.uint8)].reshape(count, 3, width // 3)
        sh = np.concatenate([sh, rest.transpose(0, 2, 1)], axis=1)
    scales = within_bounds(fractions("packed_scale"), _SCALE)
    return gaussians_from(
        means=within_bounds(fractions("packed_position"), _POSITION),
        quats=with_largest((rotation[:, 1:] - 0.5) * math.sqrt(2), np.rint(rotation[:, 0] * 3)),
        scales=np.exp(scales),
        opacities=rgba[:, 3],
        sh=sh,
    )
