"""Small pictures of photos, for a viewer to show in their cameras."""

from __future__ import annotations

import numpy as np
from PIL import Image

from aa_gaussians.captures import image_files
from aa_gaussians.captures.photos import Photo

_SIDE = 100


def thumbnail(photo: Photo) -> np.ndarray:
    """uint8 RGBA. A JPEG is decoded at up to an eighth of its size, which is much quicker."""
    with image_files.opened(photo.path) as file:
        file.draft(None, (_SIDE, _SIDE))
        image = image_files.eight_bit(file)
        if photo.turned:
            image = image_files.as_shown(image, image_files.orientation_of(file))
        stride = max(1, min(image.size) // _SIDE)
        size = image.width // stride, image.height // stride
        return np.array(image.resize(size, Image.Resampling.NEAREST).convert("RGBA"))
