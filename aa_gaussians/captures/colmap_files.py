"""The three files of a COLMAP model, as text or binary: https://colmap.github.io/format.html

pycolmap's reader refuses a model whose 2D observations were left out, as converters commonly
write them, and loads all those observations where they exist. Training needs none of them.
"""

from __future__ import annotations

import mmap
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aa_gaussians.captures.image_files import CaptureError

CAMERA_MODELS = {  # in the order of their ids, each with its parameters
    "SIMPLE_PINHOLE": "f cx cy",
    "PINHOLE": "fx fy cx cy",
    "SIMPLE_RADIAL": "f cx cy k",
    "RADIAL": "f cx cy k1 k2",
    "OPENCV": "fx fy cx cy k1 k2 p1 p2",
    "OPENCV_FISHEYE": "fx fy cx cy k1 k2 k3 k4",
    "FULL_OPENCV": "fx fy cx cy k1 k2 p1 p2 k3 k4 k5 k6",
    "FOV": "fx fy cx cy omega",
    "SIMPLE_RADIAL_FISHEYE": "f cx cy k",
    "RADIAL_FISHEYE": "f cx cy k1 k2",
    "THIN_PRISM_FISHEYE": "fx fy cx cy k1 k2 p1 p2 k3 k4 sx1 sy1",
    "RAD_TAN_THIN_PRISM_FISHEYE": "fx fy cx cy k0 k1 k2 k3 k4 k5 p0 p1 s0 s1 s2 s3",
    "SIMPLE_DIVISION": "f cx cy k",
    "DIVISION": "fx fy cx cy k",
    "SIMPLE_FISHEYE": "f cx cy",
    "FISHEYE": "fx fy cx cy",
    "EUCM": "fx fy cx cy alpha beta",
    "EQUIRECTANGULAR": "w h",
}

_COUNT = struct.Struct("<Q")
_CAMERA = struct.Struct("<IiQQ")  # id, model, width, height
_IMAGE = struct.Struct("<I7dI")  # id, quaternion, translation, camera
_OBSERVATION_BYTES, _TRACK_BYTES = 24, 8
_POINT = np.dtype([("id", "<u8"), ("xyz", "<f8", 3), ("rgb", "u1", 3), ("error", "<f8")])


class ColmapCamera(NamedTuple):
    model: str
    width: int
    height: int
    parameters: dict[str, float]


class ColmapImage(NamedTuple):
    id: int
    pose: tuple[float, ...]  # world to camera: the quaternion's w, x, y, z, then the translation
    camera: int
    name: str


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    suffix: str  # ".txt" or ".bin"

    def __str__(self) -> str:
        return f"{self.folder} ({'text' if self.suffix == '.txt' else 'binary'})"

    def path(self, part: str) -> Path:
        return self.folder / f"{part}{self.suffix}"

    def cameras(self) -> dict[int, ColmapCamera]:
        return self._read("cameras", _text_cameras, _binary_cameras)

    def images(self) -> list[ColmapImage]:
        """In the order of their ids."""
        return sorted(self._read("images", _text_images, _binary_images))

    def points(self) -> tuple[np.ndarray, np.ndarray]:
        """Positions [N, 3], and colours from 0 to 255."""
        return self._read("points3D", _text_points, _binary_points)

    def has_points(self) -> bool:
        return self.path("points3D").is_file() and self._read(
            "points3D", lambda lines: any(lines), lambda data: _COUNT.unpack_from(data)[0] > 0
        )

    def _read[T](
        self, part: str, text: Callable[[Iterator[str]], T], binary: Callable[[mmap.mmap], T]
    ) -> T:
        path = self.path(part)
        try:
            if self.suffix == ".txt":
                with path.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
                    return text(line for line in map(str.strip, lines) if line[:1] != "#")
            with (
                path.open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
            ):
                return binary(data)
        except (OSError, ValueError, OverflowError, struct.error) as error:
            cause = "it is cut short" if isinstance(error, struct.error) else error
            message = f"{self.folder} is not a usable COLMAP model: {path.name}: {cause}"
            raise CaptureError(message) from error


def _camera(model: str, width: int, height: int, values: list[float]) -> ColmapCamera:
    names = CAMERA_MODELS.get(model, "").split()
    if names and len(names) != len(values):
        raise ValueError(f"a {model} camera has {len(names)} parameters, not {len(values)}")
    return ColmapCamera(model, width, height, dict(zip(names, values, strict=False)))


def _text_cameras(lines: Iterator[str]) -> dict[int, ColmapCamera]:
    return {
        int(key): _camera(model, int(float(width)), int(float(height)), list(map(float, values)))
        for key, model, width, height, *values in map(str.split, filter(None, lines))
    }


def _binary_cameras(data: mmap.mmap) -> dict[int, ColmapCamera]:
    cameras, offset, models = {}, _COUNT.size, list(CAMERA_MODELS)
    for _ in range(_COUNT.unpack_from(data)[0]):
        key, model, width, height = _CAMERA.unpack_from(data, offset)
        if not 0 <= model < len(models):
            raise ValueError(f"camera {key} has the unknown camera model {model}")
        count = len(CAMERA_MODELS[models[model]].split())
        values = struct.unpack_from(f"<{count}d", data, offset + _CAMERA.size)
        cameras[key] = _camera(models[model], width, height, list(values))
        offset += _CAMERA.size + 8 * count
    return cameras


def _text_images(lines: Iterator[str]) -> list[ColmapImage]:
    images, observations_next = [], False
    for line in lines:
        # Each image has a line of observations, unless it was empty and an editor dropped it.
        if not line or (observations_next and _is_number(line.rsplit(maxsplit=1)[-1])):
            observations_next = False
            continue
        key, qw, qx, qy, qz, x, y, z, camera, name = line.split(maxsplit=9)
        pose = tuple(map(float, (qw, qx, qy, qz, x, y, z)))
        images.append(ColmapImage(int(key), pose, int(camera), name))
        observations_next = True
    return images


def _is_number(word: str) -> bool:
    return word.removeprefix("-").replace(".", "", 1).isdecimal()


def _binary_images(data: mmap.mmap) -> list[ColmapImage]:
    images, offset = [], _COUNT.size
    for _ in range(_COUNT.unpack_from(data)[0]):
        key, *pose, camera = _IMAGE.unpack_from(data, offset)
        start = offset + _IMAGE.size
        if (end := data.find(b"\0", start)) < 0:
            raise struct.error
        name = data[start:end].decode(errors="surrogateescape")
        images.append(ColmapImage(key, tuple(pose), camera, name))
        offset = end + 1 + _COUNT.size + _OBSERVATION_BYTES * _COUNT.unpack_from(data, end + 1)[0]
    return images


def _text_points(lines: Iterator[str]) -> tuple[np.ndarray, np.ndarray]:
    rows = [line.split(maxsplit=7)[1:7] for line in lines if line]
    table = np.array(rows, np.float64).reshape(len(rows), 6)
    return table[:, :3], table[:, 3:]


def _binary_points(data: mmap.mmap) -> tuple[np.ndarray, np.ndarray]:
    records, offset, size = bytearray(), _COUNT.size, _POINT.itemsize
    for _ in range(_COUNT.unpack_from(data)[0]):
        records += data[offset : offset + size]
        offset += size + _COUNT.size + _TRACK_BYTES * _COUNT.unpack_from(data, offset + size)[0]
    table = np.frombuffer(records, _POINT)
    return table["xyz"].astype(np.float64), table["rgb"]
