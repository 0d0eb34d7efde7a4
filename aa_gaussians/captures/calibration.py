"""A frame's lens, from the keys that nerfstudio, instant-ngp and Blender's exporters use."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from aa_gaussians.captures.image_files import CaptureError
from aa_gaussians.captures.optics import Lens

Keys = Mapping[str, Any]

_PERSPECTIVE = ("SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "PERSPECTIVE")
_FISHEYE = ("OPENCV_FISHEYE", "FISHEYE")
_OTHER_TYPES = ("OMNIDIRECTIONALSTEREO", "VR180", "ORTHOPHOTO", "FISHEYE624")
_OTHER_KEYS = {  # instant-ngp's
    "equirectangular": "an equal-area panorama (instant-ngp's `equirectangular`)",
    "orthographic": "an `orthographic` camera",
    "ftheta_p0": "an f-theta lens (`ftheta_p0`)",
}
_WHAT_WORKS = "training takes perspective, fisheye and latitude-longitude ones"


def lens_from_keys(path: Path, shared: Keys, own: Keys, size: tuple[int, int]) -> Lens:
    """A frame's `own` keys win over those that all frames share. `size` is the photo's."""
    try:
        return _lens(path, shared, own, size)
    except CaptureError:
        raise
    except (ValueError, TypeError, OverflowError) as error:
        message = f"{path} has a calibration that is not numbers as expected: {error}"
        raise CaptureError(message) from error


def _lens(path: Path, shared: Keys, own: Keys, size: tuple[int, int]) -> Lens:
    keys = {**shared, **own}
    width, height = (int(keys["w"]), int(keys["h"])) if "w" in keys and "h" in keys else size
    if min(width, height) < 1:
        raise CaptureError(f"{path} has a camera of {width}x{height} pixels")
    if keys.get("latlong"):
        return Lens.panorama(width, height)
    for key, what in _OTHER_KEYS.items():
        if keys.get(key, False) is not False:
            raise CaptureError(f"{path} has {what}; {_WHAT_WORKS}")
    model = str(keys.get("camera_model", "FISHEYE" if keys.get("is_fisheye") else "OPENCV"))
    if model.startswith(_OTHER_TYPES):
        raise CaptureError(f"{path} has a camera of type {model}; {_WHAT_WORKS}")
    if model not in (*_PERSPECTIVE, *_FISHEYE, "FULL_OPENCV", "EQUIRECTANGULAR"):
        raise CaptureError(f"{path} has the unknown camera_model {model!r}")

    # A focal length of the frame's own, however it is stated, replaces both shared ones.
    stated = own if _focal(own, "x", width) or _focal(own, "y", height) else shared
    fx, fy = _focal(stated, "x", width), _focal(stated, "y", height)
    if not (fx or fy):
        raise CaptureError(f"{path} has no focal length: give fl_x or camera_angle_x")
    cx, cy = float(keys.get("cx", width / 2)), float(keys.get("cy", height / 2))
    lens = Lens(width, height, fx or fy, fy or fx, cx, cy)
    if model == "EQUIRECTANGULAR":  # nerfstudio's focal length is pixels per half turn
        return replace(
            lens, fx=lens.fx / math.pi, fy=lens.fy / math.pi, projection="equirectangular"
        )

    named = [keys.get(key, 0) for key in ("k1", "k2", "k3", "k4", "p1", "p2")]
    k1, k2, k3, k4, p1, p2 = map(float, keys.get("distortion_params") or named)
    lens = replace(lens, radial=(k1, k2, k3, k4), tangential=(p1, p2))
    if model == "FULL_OPENCV":
        below = (k4, float(keys.get("k5", 0)), float(keys.get("k6", 0)))
        return replace(lens, radial=(k1, k2, k3, 0.0), rational=below)
    if model in _FISHEYE:
        radius = keys.get("fisheye_crop_radius")
        return replace(lens, projection="fisheye", image_circle=radius and float(radius))
    return lens


def _focal(keys: Keys, axis: str, side: int) -> float:
    if f"fl_{axis}" in keys:
        return float(keys[f"fl_{axis}"])
    angle = keys.get(f"camera_angle_{axis}") or math.radians(keys.get(f"{axis}_fov", 0))
    return angle and side / 2 / math.tan(float(angle) / 2)
