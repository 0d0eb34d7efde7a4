"""A capture's image files, read into uint8 at the size that training calls level 1."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from aa_gaussians.captures.optics import Lens
from aa_gaussians.captures.pyramid import downscale, downscale_mask

_EXIF_ORIENTATION = 0x0112


class CaptureError(ValueError):
    """A dataset cannot be used as it is. The message names the file and the cause."""


@dataclass(frozen=True, eq=False)
class Photo:
    path: Path
    mask_path: Path | None
    viewmat: Tensor  # [4, 4], world to camera
    lens: Lens  # at level 1
    shrink: int  # the file is this many times larger than level 1
    turned: bool  # the calibration is for the image as its EXIF orientation shows it
    has_alpha: bool

    @staticmethod
    def of(path: Path, mask_path: Path | None, viewmat: Tensor, lens: Lens, shrink: int) -> Photo:
        """Match a calibration to the file, which may be a resized copy of what was calibrated."""
        with opened(path) as image:
            (width, height), has_alpha = image.size, image.has_transparency_data
            turned = not _same_shape(image.size, (lens.width, lens.height)) and (
                image.getexif().get(_EXIF_ORIENTATION) in (5, 6, 7, 8)
            )
        if turned:
            width, height = height, width
        if not _same_shape((width, height), (lens.width, lens.height)):
            raise CaptureError(
                f"{path} is {width}x{height}, but its camera is for {lens.width}x{lens.height}"
            )
        if mask_path is not None and not mask_path.is_file():
            raise CaptureError(f"{mask_path}, the mask of {path.name}, is missing")
        ratios = width / lens.width / shrink, height / lens.height / shrink
        lens = lens.resized(width // shrink, height // shrink, *ratios)
        return Photo(path, mask_path, viewmat, lens, shrink, turned, has_alpha)

    def read(self) -> tuple[np.ndarray, np.ndarray | None]:
        """RGB or straight RGBA, [H, W, 3 or 4], and the mask of pixels to keep, [H, W]."""
        with opened(self.path) as image:
            pixels = _eight_bit(ImageOps.exif_transpose(image) if self.turned else image)
        size = pixels.shape[1], pixels.shape[0]
        mask = _read_mask(self.mask_path, size) if self.mask_path else None
        return downscale(pixels, self.shrink), downscale_mask(mask, self.shrink)


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise CaptureError(f"{path} cannot be read as an image: {error}") from error


def _same_shape(size: tuple[int, int], other: tuple[int, int]) -> bool:
    """Whether one is the other resized, give or take a pixel of rounding on each side."""
    (w, h), (big_w, big_h) = sorted([size, other])
    return abs(w * big_h - h * big_w) < big_w + big_h


def _eight_bit(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255
        image = Image.fromarray((np.asarray(image) / 257 + 0.5).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise OSError("32-bit pixels have no known white; save it with 8 or 16 bits")
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return np.array(image if image.mode == mode else image.convert(mode))


def _read_mask(path: Path, size: tuple[int, int]) -> np.ndarray:
    with opened(path) as image:
        if not _same_shape(image.size, size):
            raise CaptureError(
                f"{path} is {image.width}x{image.height}, but its image is {size[0]}x{size[1]}"
            )
        # Anything but zero is kept, as in nerfstudio; JPEG rings around edges, so split it midway.
        kept = np.asarray(image.convert("L")) > (127 if image.format == "JPEG" else 0)
        if image.has_transparency_data:
            kept &= np.asarray(image.convert("RGBA"))[..., 3] > 0
    if kept.shape == size[::-1]:
        return kept
    return cv2.resize((~kept).astype(np.float32), size, interpolation=cv2.INTER_AREA) == 0
