"""The pinhole views that training and scoring see: one for most photos, up to six for wide ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.captures.optics import Face, faces_of, source_pixels
from aa_gaussians.captures.photos import CaptureError, Photo
from aa_gaussians.captures.pyramid import resample


@dataclass(frozen=True, eq=False)
class View:
    photo: Photo
    photo_index: int
    face: Face
    camera: Camera  # at level 1

    def read(self) -> tuple[np.ndarray, np.ndarray | None]:
        """What `camera` saw: uint8 RGB or straight RGBA, and the mask of pixels to keep."""
        image, mask = self.photo.read()
        lens = self.photo.lens
        if lens.is_ideal:
            return image, mask
        column, row, seen = source_pixels(lens, self.face)
        border = cv2.BORDER_REPLICATE
        if lens.projection == "equirectangular" and lens.width > 6.28 * lens.fx:
            # A full turn wraps sideways; rows are held back so that the poles do not.
            border, row = cv2.BORDER_WRAP, row.clip(1, lens.height - 2)

        def remap(pixels: np.ndarray) -> np.ndarray:
            return cv2.remap(pixels, column, row, cv2.INTER_CUBIC, borderMode=border)

        if mask is not None:
            kept = np.abs(remap((~mask).astype(np.float32))) < 1e-4
            seen = kept if seen is None else kept & seen
        return resample(image, remap), seen


def views_of(photos: Sequence[Photo]) -> list[View]:
    views = []
    for index, photo in enumerate(photos):
        faces = faces_of(photo.lens)
        if not faces:
            raise CaptureError(f"{photo.path} is too small to resample into pinhole views")
        for face in faces:
            lens = face.pinhole
            K = torch.tensor([[lens.fx, 0, lens.cx], [0, lens.fy, lens.cy], [0, 0, 1.0]])
            camera = Camera(_face_viewmat(face, photo.viewmat), K, lens.width, lens.height)
            try:
                camera.validate()
            except ValueError as error:
                raise CaptureError(f"{photo.path} has an unusable camera: {error}") from error
            views.append(View(photo, index, face, camera))
    return views


def _face_viewmat(face: Face, viewmat: Tensor) -> Tensor:
    """A face's world-to-camera matrix, given its photo's."""
    if face.side == 0:
        return viewmat
    return torch.cat([torch.from_numpy(face.rotation) @ viewmat[:3], viewmat[3:]])
