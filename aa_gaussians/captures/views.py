"""The pinhole views that training and scoring see: one for most photos, up to six for wide ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.captures.image_files import CaptureError
from aa_gaussians.captures.optics import Face, faces_of, source_pixels
from aa_gaussians.captures.photos import Photo
from aa_gaussians.captures.pyramid import downscale_depth, resample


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
        seen = source_pixels(lens, self.face)[2]
        if mask is not None:
            kept = np.abs(self._remap((~mask).astype(np.float32))) < 1e-4
            seen = kept if seen is None else kept & seen
        return resample(image, self._remap), seen

    def read_depth(self, level: int = 1) -> np.ndarray | None:
        """Depth along the camera's axis in the model's units, float32 [H, W]; 0 where unknown.

        A perspective photo's depth map is taken to be along its axis, and any other's along rays.
        """
        depth, lens = self.photo.read_depth(), self.photo.lens
        if depth is None:
            return None
        if not lens.is_ideal:
            depth = self._remap(depth, cv2.INTER_NEAREST)
            if (seen := source_pixels(lens, self.face)[2]) is not None:
                depth *= seen
        if lens.projection != "pinhole":
            depth /= self.camera.rays().norm(dim=-1).numpy()
        return downscale_depth(depth, level)

    def _remap(self, pixels: np.ndarray, interpolation: int = cv2.INTER_CUBIC) -> np.ndarray:
        lens = self.photo.lens
        column, row, _ = source_pixels(lens, self.face)
        border = cv2.BORDER_REPLICATE
        if lens.projection == "equirectangular" and lens.width > 6.28 * lens.fx:
            # A full turn wraps sideways; rows are held back so that the poles do not.
            border, row = cv2.BORDER_WRAP, row.clip(1, lens.height - 2)
        return cv2.remap(pixels, column, row, interpolation, borderMode=border)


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
