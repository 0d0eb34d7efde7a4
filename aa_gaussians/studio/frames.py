"""The frames that a dataset lists, in the keys of transforms.json: files, lenses and poses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from nerfstudio.cameras.cameras import CAMERA_MODEL_TO_TYPE, CameraType

from aa_gaussians.captures.optics import Lens
from aa_gaussians.captures.photos import CaptureError, opened

_DISTORTION_KEYS = ("k1", "k2", "k3", "k4", "p1", "p2")
_FAR = 20.0
"""Cameras this many times their own spread from the origin lose precision in float32."""


@dataclass
class Frame:
    path: Path  # as listed
    entry: dict[str, Any]  # with the keys that all frames share filled in
    mask_path: Path | None

    def pose(self) -> np.ndarray:
        """Camera to world, float64 [4, 4]."""
        try:
            rows = np.array(self.entry["transform_matrix"], np.float64)[:3].reshape(3, 4)
        except (KeyError, ValueError, TypeError, IndexError) as error:
            raise CaptureError(f"{self.path} has no 3x4 or 4x4 transform_matrix") from error
        if not np.isfinite(rows).all() or np.linalg.det(rows[:, :3]) == 0:
            raise CaptureError(f"{self.path} has a singular or non-finite transform_matrix")
        # Blender multiplies a camera's axes by its object's scale, which means nothing to a view.
        rows[:, :3] /= np.linalg.norm(rows[:, :3], axis=0)
        return np.vstack([rows, [0, 0, 0, 1]])

    def lens(self, file: Path, file_downscale: int) -> Lens:
        """The calibration. `file` gives the size, where the listing does not."""
        try:
            return self._lens(file, file_downscale)
        except CaptureError:
            raise
        except (ValueError, TypeError) as error:
            message = f"{self.path} has a calibration that is not numbers as expected: {error}"
            raise CaptureError(message) from error

    def _lens(self, file: Path, file_downscale: int) -> Lens:
        entry = self.entry
        if "w" in entry and "h" in entry:
            width, height = int(entry["w"]), int(entry["h"])
        else:
            with opened(file) as image:
                width, height = image.width * file_downscale, image.height * file_downscale
        fx, fy = _focal(entry, "x", width), _focal(entry, "y", height)
        if not (fx or fy):
            raise CaptureError(f"{self.path} has no focal length: give fl_x or camera_angle_x")
        model = entry.get("camera_model", "OPENCV_FISHEYE" if entry.get("is_fisheye") else "OPENCV")
        if model not in CAMERA_MODEL_TO_TYPE:
            raise CaptureError(f"{self.path} has the unknown camera_model {model!r}")
        cx, cy = float(entry.get("cx", width / 2)), float(entry.get("cy", height / 2))
        return lens_of(
            self.path,
            CAMERA_MODEL_TO_TYPE[model],
            Lens(width, height, fx or fy, fy or fx, cx, cy),
            entry.get("distortion_params") or [entry.get(key, 0) for key in _DISTORTION_KEYS],
            entry.get("fisheye_crop_radius"),
        )


def _focal(entry: dict[str, Any], axis: str, side: int) -> float:
    if f"fl_{axis}" in entry:
        return float(entry[f"fl_{axis}"])
    angle = entry.get(f"camera_angle_{axis}") or math.radians(entry.get(f"{axis}_fov", 0))
    return angle and side / 2 / math.tan(float(angle) / 2)


def lens_of(
    path: Path,
    kind: CameraType,
    ideal: Lens,
    distortion: Sequence[float],
    image_circle: float | None = None,
) -> Lens:
    """A lens from nerfstudio's description: a type, and k1 to k4, p1 and p2."""
    if kind == CameraType.EQUIRECTANGULAR:  # nerfstudio's focal length is pixels per half turn
        fx, fy = ideal.fx / math.pi, ideal.fy / math.pi
        return replace(ideal, fx=fx, fy=fy, projection="equirectangular")
    if kind not in (CameraType.PERSPECTIVE, CameraType.FISHEYE):
        raise CaptureError(
            f"{path} has a camera of type {kind.name}; "
            "training takes perspective, fisheye and equirectangular ones"
        )
    k1, k2, k3, k4, p1, p2 = terms = [float(term) for term in distortion]
    if not all(map(math.isfinite, (*terms, ideal.fx, ideal.fy, ideal.cx, ideal.cy))):
        raise CaptureError(f"{path} has a non-finite calibration")
    lens = replace(ideal, radial=(k1, k2, k3, k4), tangential=(p1, p2))
    if kind == CameraType.FISHEYE:
        return replace(lens, projection="fisheye", image_circle=image_circle)
    return lens


@dataclass(frozen=True)
class Downscale:
    """Level 1, and where a dataset may keep copies of its files at that size."""

    factor: int = 1
    copy_of: Callable[[Path, int, bool], Path] = lambda path, factor, is_mask: path

    def locate(self, path: Path, is_mask: bool = False) -> tuple[Path, int]:
        """The file to read, and how much more to shrink it in memory."""
        if self.factor > 1 and (copy := self.copy_of(path, self.factor, is_mask)).is_file():
            return copy, 1
        return path, self.factor

    def finds(self, frame: Frame) -> bool:
        return self.locate(frame.path)[0].is_file()


def distant_origin(positions: np.ndarray) -> np.ndarray:
    """The cameras' centre if it is far from the origin, else zero."""
    centre = positions.mean(axis=0)
    spread = np.linalg.norm(positions - centre, axis=1).max()
    return centre if np.linalg.norm(centre) > _FAR * spread > 0 else np.zeros(3)
