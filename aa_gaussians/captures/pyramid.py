"""Smaller copies of an image. A partial last row or column is dropped, so that dividing the
intrinsics by the factor is exact at any size (see `Camera.scaled`)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, overload

import cv2
import numpy as np
from PIL import Image

Filter = Literal["average", "truncated", "bicubic"]
"""The true mean of what is seen, or what the papers' code does to renderings and to photos."""


def block_means(image: np.ndarray, factor: int) -> np.ndarray:
    """The mean of each `factor` x `factor` block, in the image's own type."""
    height, width = image.shape[0] // factor, image.shape[1] // factor
    whole = image[: height * factor, : width * factor]
    return cv2.resize(whole, (width, height), interpolation=cv2.INTER_AREA)


def resample(image: np.ndarray, operation: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Apply a linear operation to uint8 RGB or straight RGBA, weighting colour by alpha."""
    if image.shape[2] == 3:
        return operation(image)
    result = operation(cv2.multiply(image, _colour_weights(image), dtype=cv2.CV_32F))
    result /= np.maximum(_colour_weights(result), 1e-3)
    return (result + 0.5).clip(0, 255).astype(np.uint8)


def _colour_weights(rgba: np.ndarray) -> np.ndarray:
    """(alpha, alpha, alpha, 1): numpy is several times slower on a slice of three channels."""
    alpha = cv2.extractChannel(rgba, 3)
    return cv2.merge([alpha, alpha, alpha, np.ones_like(alpha)])


def downscale(image: np.ndarray, factor: int, how: Filter = "average") -> np.ndarray:
    """A level of uint8 RGB or straight RGBA."""
    if factor == 1:
        return image
    if how == "bicubic":
        height, width = image.shape[0] // factor, image.shape[1] // factor
        whole = (0, 0, width * factor, height * factor)
        smaller = Image.fromarray(image).resize((width, height), Image.Resampling.BICUBIC, whole)
        return np.array(smaller)
    if how == "truncated":  # means of straight RGBA, which darken silhouettes
        means = block_means(image.astype(np.float32), factor)
        return (means + 0.5 / factor**2).astype(np.uint8)  # half a step absorbs float error
    return resample(image, lambda pixels: block_means(pixels, factor))


@overload
def downscale_mask(mask: np.ndarray, factor: int) -> np.ndarray: ...
@overload
def downscale_mask(mask: None, factor: int) -> None: ...
def downscale_mask(mask: np.ndarray | None, factor: int) -> np.ndarray | None:
    """A level of a boolean mask: a pixel is kept only if all of it is."""
    if mask is None or factor == 1:
        return mask
    return block_means((~mask).astype(np.float32), factor) == 0


def downscale_depth(depth: np.ndarray, factor: int) -> np.ndarray:
    """A level of a depth map: the mean of what is known in each block, and 0 where nothing is."""
    if factor == 1:
        return depth
    known = block_means((depth > 0).astype(np.float32), factor)
    return block_means(depth, factor) / np.maximum(known, np.float32(0.5 / factor**2))


def composite(image: np.ndarray, background: tuple[float, float, float]) -> np.ndarray:
    """uint8 RGB, or straight RGBA over `background`, as float32 RGB."""
    colour = image[..., :3] / np.float32(255)
    if image.shape[2] == 3:
        return colour
    alpha = image[..., 3:] / np.float32(255)
    return colour * alpha + np.array(background, np.float32) * (1 - alpha)
