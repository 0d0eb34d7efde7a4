"""Image files as phones and editors save them: any size, bit depth, profile and orientation."""

from __future__ import annotations

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms

_HEIF_SUFFIXES = (".heic", ".heif", ".hif")
SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".avif", *_HEIF_SUFFIXES)
VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".avi", ".webm", ".mts", ".3gp")

_MOST_PIXELS = 1 << 28
_pillows_limit = threading.Lock()

_EXIF_ORIENTATION = 0x0112
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)
"""The EXIF orientations that swap width and height."""


class CaptureError(ValueError):
    """A dataset cannot be used as it is. The message names the file and the cause."""


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """The image, not yet decoded. A failure to decode it within the block names the file."""
    if path.suffix.lower() in _HEIF_SUFFIXES:
        import pi_heif

        pi_heif.register_heif_opener()
    try:
        with _pillows_limit:  # which is global, and takes a phone's largest photos for an attack
            limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
            try:
                image = Image.open(path)
            finally:
                Image.MAX_IMAGE_PIXELS = limit
        with image:
            if image.width * image.height > _MOST_PIXELS:
                raise OSError(f"{image.width}x{image.height} is over {_MOST_PIXELS:,} pixels")
            yield image
    except CaptureError:
        raise
    except (OSError, SyntaxError, EOFError, ValueError, Image.DecompressionBombError) as error:
        raise CaptureError(f"{path} cannot be read as an image: {error}") from error


def orientation_of(image: Image.Image) -> int:
    """The EXIF orientation, which is 1 for an image that is stored as it is shown."""
    tag = image.getexif().get(_EXIF_ORIENTATION)
    return tag if tag in _TO_UPRIGHT else 1


def as_shown(image: Image.Image, orientation: int) -> Image.Image:
    return image if orientation == 1 else image.transpose(_TO_UPRIGHT[orientation])


def as_stored(image: Image.Image, orientation: int) -> Image.Image:
    """The inverse of `as_shown`."""
    return as_shown(image, {6: 8, 8: 6}.get(orientation, orientation))


def same_shape(size: tuple[int, int], other: tuple[int, int]) -> bool:
    """Whether one is the other resized, give or take a pixel of rounding on each side."""
    (w, h), (big_w, big_h) = sorted([size, other])
    return abs(w * big_h - h * big_w) < big_w + big_h


def eight_bit(image: Image.Image) -> Image.Image:
    """RGB, or RGBA if the image has any transparency."""
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255
        image = Image.fromarray((np.asarray(image) / 257 + 0.5).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise OSError("32-bit pixels have no known white; save it with 8 or 16 bits")
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """An RGB or RGBA image whose colours are in the ICC `profile`, converted to sRGB."""
    conversion = _conversion(profile, image.mode) if profile else None
    return image if conversion is None else conversion.apply(image)


@lru_cache(maxsize=8)
def _conversion(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, and for a profile that no viewer would apply to RGB pixels."""
    try:
        conversion = ImageCms.buildTransform(
            ImageCms.getOpenProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            mode,
            ImageCms.Intent.RELATIVE_COLORIMETRIC,
            ImageCms.Flags.NOCACHE,  # so that threads can share it
        )
    except ImageCms.PyCMSError:
        return None
    colours = 51 * np.indices((6, 6, 6), np.uint8).reshape(3, 1, -1).T
    probe = Image.fromarray(colours).convert(mode)
    change = np.asarray(conversion.apply(probe), int) - np.asarray(probe)
    return conversion if np.abs(change).max() > 3 else None  # sRGB's many profiles differ so much
