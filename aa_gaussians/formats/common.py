"""What the formats share: errors, limits on what a file may claim, and packed numbers."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
import torch

from aa_gaussians.gaussians import Gaussians

MAX_GAUSSIANS = 100_000_000
"""A file that claims more is refused before anything is allocated: it would need over 20 GB."""

_FEW, _MOST_IN_A_BYTE = 1_000_000, 4
"""A real Gaussian takes ten bytes or more. A large count in far fewer is damage, or a bomb."""

CACHED_ROWS = 4096
"""Wide tables are worked on this many rows at a time, so that they pass through memory once."""

Neighbours = Callable[[str], bytes]
"""Gives the files of a folder or an archive by their relative paths."""


class SplatFileError(ValueError):
    """A file that cannot be read or written as a scene. The message names the file and cause."""


class RangeError(SplatFileError):
    """A scene with values that the format cannot hold."""


class SplatFileWarning(UserWarning):
    """A file was read, but for some of its values, which the message counts."""


def check_count(count: object, stored_bytes: int | None = None) -> int:
    """The number of Gaussians that a header gives, if it can be believed."""
    if not isinstance(count, int) or count < 0:
        raise ValueError(f"its Gaussian count is {count!r}")
    if count > MAX_GAUSSIANS:
        raise ValueError(
            f"its header claims {count:,} Gaussians, over the limit of {MAX_GAUSSIANS:,}"
        )
    if stored_bytes is not None and count > max(_FEW, _MOST_IN_A_BYTE * stored_bytes):
        raise ValueError(
            f"it is truncated or damaged: it claims {count:,} Gaussians in {stored_bytes:,} bytes"
        )
    return count


def rest_count(degree: object) -> int:
    """The number of SH coefficients per channel after the constant one."""
    if not isinstance(degree, int) or not 0 <= degree <= 3:
        raise ValueError(f"its spherical harmonics have degree {degree!r}; 0 to 3 are supported")
    return (degree + 1) ** 2 - 1


def read_neighbour(read: Neighbours, name: str) -> bytes:
    """A file that another names. Nothing outside their folder is read."""
    path = PureWindowsPath(name)  # which knows both kinds of slash
    if path.anchor or ".." in path.parts:
        raise ValueError(f"it names a file outside its own folder, {name!r}")
    try:
        return read(path.as_posix())
    except (FileNotFoundError, KeyError) as error:
        raise ValueError(f"it needs {name}, which is missing") from error
    except (OSError, EOFError, RuntimeError) as error:
        raise ValueError(f"its {name} cannot be read ({error})") from error


def parse_json(text: bytes, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its {name} is truncated or not JSON ({error})") from error


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


@contextmanager
def following_json(name: str, what: str) -> Iterator[None]:
    """Reports a missing field, or one of the wrong type, as a fault of the file."""
    try:
        yield
    except (KeyError, IndexError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"its {name} does not describe {what} ({error!r})") from error


def unit_quats(quats: np.ndarray) -> np.ndarray:
    """Unit wxyz quaternions from ones of any length. Zero is no rotation, as it is drawn."""
    lengths = np.sqrt(np.einsum("ni,ni->n", quats, quats, dtype=np.float64))[:, None]
    return np.where(lengths > 0, quats / np.maximum(lengths, 1e-300), [1, 0, 0, 0]).astype("f4")


def without_largest(unit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The three smallest parts of unit quaternions whose fourth is made positive, and its place."""
    index = np.abs(unit).argmax(axis=1)
    is_largest = np.arange(4) == index[:, None]
    return unit[~is_largest].reshape(-1, 3) * np.sign(unit[is_largest])[:, None], index


def with_largest(three: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Unit quaternions [N, 4] from their three smallest parts and the place of the fourth."""
    is_largest = np.arange(4) == index[:, None]
    quats = np.empty((len(three), 4), np.float32)
    quats[~is_largest] = three.ravel()
    quats[is_largest] = np.sqrt(np.maximum(0, 1 - np.einsum("ni,ni->n", three, three)))
    return quats


def to_bytes(values: np.ndarray) -> np.ndarray:
    """The nearest bytes to values that are within rounding of 0 to 255."""
    return np.rint(values).clip(0, 255).astype(np.uint8)


def middle_sizes(scales: np.ndarray) -> np.ndarray:
    """The size of each Gaussian's middle axis, [N, 1]."""
    a, b, c = scales.T
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))[:, None]


def log_sizes(scales: np.ndarray) -> np.ndarray:
    """Finite logarithms. A flat Gaussian gets a thickness far below the rounding of its width."""
    return np.log(np.maximum(scales, np.maximum(1e-3 * middle_sizes(scales), 1e-20)))


def remoteness(points: np.ndarray) -> np.ndarray:
    """How far each point is from the scene's middle, as a multiple of the median distance."""
    some = slice(None, None, len(points) // 10_000 + 1)
    distances = np.linalg.norm(points - np.median(points[some], axis=0), axis=1)
    return distances / (np.median(distances[some]) or 1)


def gaussians_from(**arrays: np.ndarray) -> Gaussians:
    """A scene of float32 tensors from activated values, by field name."""
    tensors: dict[str, Any] = {
        name: torch.from_numpy(np.require(array, np.float32, ["C", "W"]))
        for name, array in arrays.items()
    }
    return Gaussians(**tensors)


def joined(parts: Sequence[Gaussians]) -> Gaussians:
    """The parts of one file as one scene, of the highest SH degree among them."""
    if len(parts) == 1:
        return parts[0]
    terms = max(part.sh.shape[1] for part in parts)
    padded = [
        replace(part, sh=torch.nn.functional.pad(part.sh, (0, 0, 0, terms - part.sh.shape[1])))
        for part in parts
    ]
    tensors: dict[str, Any] = {
        name: torch.cat([getattr(part, name) for part in padded]) for name in parts[0].tensors()
    }
    return replace(parts[0], **tensors)
