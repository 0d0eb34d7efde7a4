"""What the formats share: limits, the method's markers, and packed numbers."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method

MAX_GAUSSIANS = 100_000_000
"""A file that claims more is refused before anything is allocated: it would need over 20 GB."""

_METHOD_KEY = "aa-gaussians method "
# Brush and splat-transform read the first of each; Postshot has written the other two.
_ANTIALIASED = ("splatrendermode: mip", "antialiased 1", "postshot.anti_aliasing=1")
_PLAIN = ("splatrendermode: default", "antialiased 0", "postshot.anti_aliasing=0")


class SplatFileError(ValueError):
    """A file that cannot be read or written as a scene. The message names the file and cause."""


class RangeError(SplatFileError):
    """A scene with values that the format cannot hold. `within_range` gives one that it can."""


def check_count(count: object) -> int:
    """The number of Gaussians that a header gives, if it can be believed."""
    if not isinstance(count, int) or count < 0:
        raise ValueError(f"its Gaussian count is {count!r}")
    if count > MAX_GAUSSIANS:
        raise ValueError(
            f"its header claims {count:,} Gaussians, over the limit of {MAX_GAUSSIANS:,}"
        )
    return count


def rest_count(degree: object) -> int:
    """The number of SH coefficients per channel after the constant one."""
    if not isinstance(degree, int) or not 0 <= degree <= 3:
        raise ValueError(f"its spherical harmonics have degree {degree!r}; 0 to 3 are supported")
    return (degree + 1) ** 2 - 1


def is_antialiased(method: Method | None) -> bool:
    """Whether other viewers come closest with their opacity-compensating 2D filter on."""
    return method is not None and method.name != "classic"


def method_comments(method: Method | None) -> list[str]:
    """Header lines: the markers that other viewers read, then the exact method."""
    if method is None:
        return []
    markers = ["SplatRenderMode: default"]
    if is_antialiased(method):
        markers = ["SplatRenderMode: mip", "antialiased 1", "postshot.anti_aliasing=1"]
    return [*markers, _METHOD_KEY + json.dumps(asdict(method))]


def method_from_comments(comments: Sequence[str]) -> Method | None:
    """The method that a header records, or None if it is silent."""
    marked = None
    for comment in (line.strip() for line in comments):
        if comment.startswith(_METHOD_KEY):
            try:
                return Method(**json.loads(comment.removeprefix(_METHOD_KEY)))
            except (TypeError, ValueError) as error:
                raise ValueError(f"its header records an unknown method ({error})") from error
        if comment.lower() in _ANTIALIASED:
            marked = Method("mip")
        elif comment.lower() in _PLAIN:
            marked = Method("classic")
    return marked


def up_comments(up: Sequence[float]) -> list[str]:
    """Header lines for the unit vector that points up: nerfstudio's if it is +z, and ours."""
    stock = ["Vertical Axis: z"] if up[2] > 0.99 else []
    return [*stock, "aa-gaussians up " + " ".join(f"{value:.6f}" for value in up)]


def recorded_up(path: Path) -> np.ndarray | None:
    """Which way is up, if a PLY's or an SPZ's header says."""
    if not path.is_file():
        return None
    with path.open("rb") as stream:
        start = stream.read(4096)
    if found := re.search(rb"aa-gaussians up" + rb" (-?[01]\.\d{6})" * 3, start):
        up = np.array([float(value) for value in found.groups()])
        return up / np.linalg.norm(up) if up.any() else None
    return np.array([0.0, 0.0, 1.0]) if b"comment Vertical Axis: z" in start else None


def with_largest(three: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Unit quaternions [N, 4] from their three smallest parts and the place of the fourth."""
    is_largest = np.arange(4) == index[:, None]
    quats = np.empty((len(three), 4), np.float32)
    quats[~is_largest] = three.ravel()
    quats[is_largest] = np.sqrt(np.maximum(0, 1 - np.einsum("ni,ni->n", three, three)))
    return quats


def gaussians_from(method: Method | None, **arrays: np.ndarray) -> Gaussians:
    """A scene of float32 tensors from activated values, by field name."""
    tensors = {
        name: torch.from_numpy(np.require(array, np.float32, ["C", "W"]))
        for name, array in arrays.items()
    }
    return Gaussians(**tensors, method=method)
