"""What `as-published` changes, resolved once into a value that each stage reads its part of."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from aa_gaussians.camera import Camera
from aa_gaussians.method import Method


@dataclass(frozen=True)
class Protocol:
    """How photos are prepared, trained on and scored. The defaults are ours."""

    recipe: Literal["ours", "papers"] = "ours"
    """Where the training settings that a user leaves open come from."""
    levels: Literal["averages", "papers"] = "averages"
    """How a photo is made smaller: true averages of what is seen, or as the papers' code does."""
    test_photos: Literal["parser", "by-name"] = "parser"
    """Whether every eighth photo of a COLMAP model is counted in the parser's order or by name."""
    near: float | None = None
    """The near plane in the dataset's own units, where it is not a camera's default."""
    subpixels: Literal["auto", 1] = "auto"
    ssim_border: Literal["mirror", "zeros"] = "mirror"
    rescales_for_lpips: bool = True
    """Whether LPIPS's network gets the [-1, 1] that it expects, or the papers' [0, 1]."""

    @staticmethod
    def of(as_published: bool) -> Protocol:
        return PUBLISHED if as_published else OURS

    def scaled(self, scale: float) -> Protocol:
        """The same protocol for a scene that is `scale` times as large as its dataset."""
        return self if self.near is None else replace(self, near=self.near * scale)

    def camera_for(self, method: Method, camera: Camera) -> Camera:
        """`camera` with this near plane, which the papers apply only to 2D splats."""
        if self.near is None or method.traits.rays is not None:
            return camera
        return replace(camera, near=self.near)


OURS = Protocol()
PUBLISHED = Protocol(
    recipe="papers",
    levels="papers",
    test_photos="by-name",
    near=0.2,
    subpixels=1,
    ssim_border="zeros",
    rescales_for_lpips=False,
)
