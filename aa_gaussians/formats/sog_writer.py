"""Writing SOG. Version 2 is written, as Spark and older PlayCanvas do not read version 3."""

from __future__ import annotations

import io
import math
import zipfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from aa_gaussians.formats.comments import comments_of, is_antialiased
from aa_gaussians.formats.common import (
    CACHED_ROWS,
    json_bytes,
    log_sizes,
    middle_sizes,
    remoteness,
    to_bytes,
    unit_quats,
)
from aa_gaussians.formats.palette import Vectors, codebook, palette
from aa_gaussians.formats.ranges import check_steps
from aa_gaussians.formats.sog import META, PALETTE_COLUMNS
from aa_gaussians.gaussians import Gaussians, morton_order

GENERATOR = {"generator": "aa-gaussians"}

_LARGEST_PALETTE = 1 << 16
_SMALLEST_PALETTE, _GAUSSIANS_PER_ENTRY = 1024, 16
_COLOUR_ERROR = 4 / 255
"""The palette grows until a Gaussian's colour is off by about this, averaged over directions."""
_SIZE_POWER = 2.5
"""Its squared error falls about as this root of its size."""
_LEAST_GROWTH, _MOST_GROWTH = 1.2, 3
"""Of its size, in one try. The error falls faster as the size nears the count of Gaussians."""
_WEBP = dict(method=1, quality=25)


def write_sog(scene: Gaussians, stream: BinaryIO) -> None:
    """The files in one archive. They are compressed already, so it only stores them."""
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in sog_files(scene).items():
            entry = zipfile.ZipInfo(name)  # with no date, so that a scene gives the same bytes
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, data)


def sog_files(scene: Gaussians, rows: np.ndarray | None = None) -> dict[str, bytes]:
    """The images and then meta.json, by name. They hold `rows`, or else all in Morton order."""
    if not len(scene):
        raise ValueError("SOG cannot hold a scene with no Gaussians")
    whole = rows is None
    rows = morton_order(scene.means).numpy() if rows is None else rows
    turns, scales = _least_turned(scene.quats.numpy()[rows], scene.scales.numpy()[rows])
    opacities, sh = scene.opacities.numpy()[rows], scene.sh.numpy()
    means = scene.means.numpy()[rows]
    weights = _weights(means, opacities, scales)
    meta: dict[str, Any] = {"version": 2, "asset": GENERATOR, "count": len(rows)}
    images = {}
    # Pillow releases the GIL, so the images are compressed while the palette is being chosen.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:

        def add(name: str, texels: np.ndarray, width: int | None = None) -> str:
            images[f"{name}.webp"] = pool.submit(_webp, texels, width)
            return f"{name}.webp"

        low, high, steps = _positions(means, scales)
        files = [add("means_l", steps.astype(np.uint8)), add("means_u", to_bytes(steps >> 8))]
        meta["means"] = {"mins": low.tolist(), "maxs": high.tolist(), "files": files}
        # The part left out is always w, the first, which an alpha of 252 stands for.
        texels = np.c_[
            to_bytes(127.5 + turns * (255 / math.sqrt(2))), np.full(len(rows), 252, "u1")
        ]
        meta["quats"] = {"files": [add("quats", texels)]}
        book, codes = codebook(log_sizes(scales), weights)
        meta["scales"] = {"codebook": _short(book), "files": [add("scales", codes)]}
        book, codes = codebook(sh[rows, 0], weights)
        texels = np.c_[codes, to_bytes(255 * opacities)]
        meta["sh0"] = {"codebook": _short(book), "files": [add("sh0", texels)]}
        if scene.sh_degree:
            entries, labels = _palette(Vectors(sh.reshape(len(sh), -1)[:, 3:], rows, weights))
            book, codes = codebook(entries, np.bincount(labels, weights, len(entries)))
            digits = np.stack([labels, labels >> 8, 0 * labels], axis=1).astype(np.uint8)
            width = PALETTE_COLUMNS * (sh.shape[1] - 1)
            meta["shN"] = {
                "count": len(entries),
                "bands": scene.sh_degree,
                "codebook": _short(book),
                "files": [
                    add("shN_centroids", codes.reshape(-1, 3), width),
                    add("shN_labels", digits),
                ],
            }
    meta |= description(scene, with_comments=whole)
    return {name: image.result() for name, image in images.items()} | {META: json_bytes(meta)}


def description(scene: Gaussians, with_comments: bool = True) -> dict[str, Any]:
    """The fields of a meta.json or a lod-meta.json that say how the scene is to be drawn."""
    model = {"model": "antialiased"} if is_antialiased(scene.method) else {}
    return {**model, "comments": comments_of(scene)} if with_comments else model


def _weights(means: np.ndarray, opacities: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """How much each Gaussian's errors show: its opacity times its width as seen from the middle."""
    area = np.maximum(scales.max(axis=1).astype(np.float64) * middle_sizes(scales)[:, 0], 1e-60)
    weights = np.maximum(opacities, 1 / 255) * np.sqrt(area) / np.maximum(remoteness(means), 1)
    return np.maximum(weights / weights.mean(), 1e-6).astype(np.float32)


def _positions(means: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The bounds of the signed logarithms of the positions, and 16 bits for each within them."""
    logged = np.copysign(np.log1p(np.abs(means), dtype=np.float64), means)
    low, high = logged.min(axis=0), logged.max(axis=0)
    step = (high - low) / 65535
    some = slice(None, None, len(means) // 10_000 + 1)
    check_steps((step * (1 + np.abs(means[some]))).max(axis=1), scales[some], "SOG")
    logged -= low
    logged /= np.where(step > 0, step, 1)
    return low, high, np.rint(logged).astype(np.uint16)


def _least_turned(quats: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same ellipsoids with their axes relabelled: each quaternion's xyz, with w > 0, and sizes.

    An ellipsoid can be described by 24 rotations. Taking the smallest saves over four bits.
    """
    cube = Rotation.create_group("O")
    axes = np.abs(cube.as_matrix()).argmax(axis=1)
    x, y, z, w = cube.as_quat().T
    # What each of the cube's rotations, applied first, does to a wxyz quaternion: [24, 4, 4].
    times = np.array([[w, -x, -y, -z], [x, w, z, -y], [y, -z, w, x], [z, y, -x, w]], np.float32)
    times = np.ascontiguousarray(times.transpose(2, 0, 1))
    turns, sizes = np.empty_like(scales), np.empty_like(scales)
    for start in range(0, len(quats), CACHED_ROWS):
        part = slice(start, start + CACHED_ROWS)
        unit = unit_quats(quats[part])
        best = np.abs(unit @ times[:, 0].T).argmax(axis=1)
        turned = np.einsum("nij,nj->ni", times[best], unit)
        turns[part] = turned[:, 1:] * np.sign(turned[:, :1])
        sizes[part] = np.take_along_axis(scales[part], axes[best], axis=1)
    return turns, sizes


def _palette(vectors: Vectors) -> tuple[np.ndarray, np.ndarray]:
    size = min(max(len(vectors) // _GAUSSIANS_PER_ENTRY, _SMALLEST_PALETTE), _LARGEST_PALETTE)
    while True:
        entries, labels, error = palette(vectors, size)
        # The harmonics are orthonormal, so this is its mean over 3 channels and all directions.
        excess = error / (12 * math.pi) / _COLOUR_ERROR**2
        growth = min(min(excess, _MOST_GROWTH) ** _SIZE_POWER, _MOST_GROWTH)
        wanted = min(int(size * growth), _LARGEST_PALETTE)
        if wanted < _LEAST_GROWTH * size:
            return entries, labels
        size = wanted


def _short(book: np.ndarray) -> list[float]:
    return [float(f"{value:.7g}") for value in book]


def _webp(texels: np.ndarray, width: int | None) -> bytes:
    """Texels [N, 3 or 4] row by row, by default in a square whose sides are multiples of 4."""
    height = 1 if width else 4
    width = width or 4 * math.ceil(math.sqrt(len(texels)) / 4)
    height *= math.ceil(len(texels) / width / height)
    padded = np.pad(texels, ((0, width * height - len(texels)), (0, 0)), "edge")
    stream = io.BytesIO()
    image = Image.fromarray(padded.reshape(height, width, -1))
    image.save(stream, "WEBP", lossless=True, exact=True, **_WEBP)
    return stream.getvalue()
