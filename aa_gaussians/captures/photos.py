"""A photo with its mask and depth map, read at the size that training calls level 1."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from torch import Tensor

from aa_gaussians.captures import image_files
from aa_gaussians.captures.image_files import CaptureError, opened, same_shape
from aa_gaussians.captures.optics import Lens
from aa_gaussians.captures.pyramid import Filter, downscale, downscale_mask

HUGE_PHOTO = 64_000_000
"""Pixels. A larger photo takes gigabytes to decode whole, and more to train on."""


@dataclass(frozen=True, eq=False)
class Photo:
    name: str  # as the dataset lists it
    path: Path
    viewmat: Tensor  # [4, 4], the model's frame to the camera's
    lens: Lens  # at level 1
    shrink: int = 1  # the file is this many times larger than level 1
    turned: bool = False  # the calibration is for the image as its EXIF orientation shows it
    has_alpha: bool = False
    mask_path: Path | None = None
    mask_inverted: bool = False  # it marks what to leave out, where most mark what to keep
    depth_path: Path | None = None
    depth_unit: float = 1.0  # the length in the model's frame of 1 in the depth map
    filter: Filter = "average"
    to_srgb: bool = True

    def read(self) -> tuple[np.ndarray, np.ndarray | None]:
        """uint8 RGB or straight RGBA, [H, W, 3 or 4], and the mask of pixels to keep, [H, W]."""
        with opened(self.path) as file:
            shrink = self.shrink // _decode_smaller(file, self.shrink)
            image = image_files.eight_bit(file)
            if self.turned:
                image = image_files.as_shown(image, image_files.orientation_of(file))
            if self.to_srgb:
                image = image_files.in_srgb(image, file.info.get("icc_profile"))
            whole = np.array(image)
        # The papers truncate only the levels that they make of a full-size rendering.
        pixels = downscale(whole, shrink, "average" if self.filter == "truncated" else self.filter)
        return np.ascontiguousarray(pixels[: self.lens.height, : self.lens.width]), self.read_mask()

    def downscale(self, image: np.ndarray, level: int) -> np.ndarray:
        """A coarser level of this photo's uint8 pixels, by the filter of its protocol."""
        return downscale(image, level, self.filter)

    def read_mask(self) -> np.ndarray | None:
        if self.mask_path is None:
            return None
        with opened(self.mask_path) as file:
            # All but zero is kept, as in nerfstudio; JPEG rings around edges, so split it midway.
            black = 127 if file.format == "JPEG" else 0
            image, size = self._lined_up(file, self.mask_path)
            if self.mask_inverted:
                kept = np.asarray(image.convert("RGB")).max(axis=2) <= black
            else:
                kept = np.asarray(image.convert("L")) > black
                if image.has_transparency_data:
                    kept &= np.asarray(image.convert("RGBA"))[..., 3] > 0
        if kept.shape != size[::-1]:
            kept = cv2.resize((~kept).astype(np.float32), size, interpolation=cv2.INTER_AREA) == 0
        return downscale_mask(kept, self.shrink)

    def read_depth(self) -> np.ndarray | None:
        """float32 [H, W] in the model's units, and 0 where the depth is unknown."""
        if self.depth_path is None:
            return None
        if self.depth_path.suffix.lower() == ".npy":
            image, size = self._lined_up(_array_as_image(self.depth_path), self.depth_path)
            values = np.asarray(image)
        else:
            with opened(self.depth_path) as file:
                if len(file.getbands()) > 1:
                    raise OSError(f"a depth map has one channel, and this is {file.mode}")
                image, size = self._lined_up(file, self.depth_path)
                values = np.asarray(image, np.float32)
        # The nearest sample, as a mean across an edge would lie on neither surface.
        rows, columns = (
            ((np.arange(count) + 0.5) * self.shrink * have / whole).astype(int)
            for count, have, whole in zip(
                (self.lens.height, self.lens.width), values.shape, size[::-1], strict=True
            )
        )
        depth = values[np.ix_(rows, columns)] * np.float32(self.depth_unit)
        return np.where(np.isfinite(depth) & (depth > 0), depth, np.float32(0))

    def _lined_up(self, layer: Image.Image, path: Path) -> tuple[Image.Image, tuple[int, int]]:
        """A mask or depth map, turned as the photo's pixels are, and the size of those."""
        with opened(self.path) as file:
            size = file.size[::-1] if self.turned else file.size
            own = image_files.orientation_of(layer)
            if own == 1 and same_shape(layer.size, size):
                return layer, size
            photos = image_files.orientation_of(file)
        if self.turned:
            turned = image_files.as_shown(layer, photos if own == 1 else own)
        else:
            turned = image_files.as_stored(image_files.as_shown(layer, own), photos)
        for candidate in (turned, layer):  # a tag may have outlived the rotation that it asked for
            if same_shape(candidate.size, size):
                return candidate, size
        raise CaptureError(
            f"{path} is {layer.width}x{layer.height}, but its image is {size[0]}x{size[1]}"
        )


def fitted_to_file(photo: Photo, file: Image.Image) -> Photo:
    """Match a calibration to the file, which may be a resized copy of what was calibrated."""
    lens, shrink = photo.lens, photo.shrink
    calibrated = lens.width, lens.height
    turned = (
        not same_shape(file.size, calibrated)
        and image_files.orientation_of(file) in image_files.SIDEWAYS
    )
    width, height = file.size[::-1] if turned else file.size
    if not same_shape((width, height), calibrated):
        raise CaptureError(
            f"{photo.path} is {width}x{height}, but its camera is for {lens.width}x{lens.height}"
        )
    if min(width, height) < shrink:
        raise CaptureError(f"{photo.path} has no pixels left at a downscale factor of {shrink}")
    ratios = width / lens.width / shrink, height / lens.height / shrink
    lens = lens.resized(width // shrink, height // shrink, *ratios)
    return replace(photo, lens=lens, turned=turned, has_alpha=file.has_transparency_data)


def _decode_smaller(file: Image.Image, shrink: int) -> int:
    """Have JPEG's decoder do part of a huge photo's shrinking. Returns the factor that it takes."""
    width, height = file.size
    factor = math.gcd(shrink, 8, width, height)
    if width * height <= HUGE_PHOTO or factor == 1:
        return 1
    file.draft(None, (width // factor, height // factor))
    return width // file.width


def _array_as_image(path: Path) -> Image.Image:
    try:
        values = np.load(path).astype(np.float32)
        return Image.fromarray(values.reshape(values.shape[:2]))
    except (OSError, ValueError, EOFError) as error:
        raise CaptureError(f"{path} cannot be read as a depth map: {error}") from error
