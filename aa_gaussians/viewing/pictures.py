"""What a viewer shows, given the state of its controls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from aa_gaussians.camera import Camera, Projection
from aa_gaussians.export.box import Box
from aa_gaussians.gaussians import SH_C0, Gaussians
from aa_gaussians.method import Method
from aa_gaussians.rendering.render import Image
from aa_gaussians.viewing.lenses import Subpixels, render_through

_RATE_OCTAVES = 8
"""The sampling-rate output spans this many doublings, with the training scale in the middle."""


@dataclass(frozen=True)
class Look:
    """One way to draw a scene."""

    method: Method
    subpixels: Subpixels = 1

    @staticmethod
    def of(scene: Gaussians) -> Look:
        """The scene at its best. A file that names no method is drawn as other viewers draw it."""
        return Look(scene.method or Method("classic"), "auto")


@dataclass(frozen=True)
class Display:
    """How a picture is put together."""

    look: Look
    right: Look | None = None
    """Shown to the right of `split`, a fraction of the width."""
    split: float = 0.5
    zoom_out: int = 1
    """Draw this many times smaller, then enlarge the pixels."""
    projection: Projection = "pinhole"
    """Replaces a pinhole camera. A fisheye spans 180 degrees across the longer side, and an
    equirectangular image is the largest of 2:1 that fits."""

    def hurried(self) -> Display:
        """The same without sub-pixels, which would cost a small preview as much as a full frame."""
        right = self.right and replace(self.right, subpixels=1)
        return replace(self, look=replace(self.look, subpixels=1), right=right)

    def draw_divider(self, pixels: np.ndarray) -> None:
        """Mark where the two sides meet in finished pixels [H, W, 3], on light and dark alike."""
        column = round(self.split * pixels.shape[1])
        if self.right is not None and 0 < column < pixels.shape[1]:
            pixels[:, column - 1], pixels[:, column] = 0, 255


@dataclass(frozen=True)
class Picture:
    """One view of a scene, from which each output is drawn when it is asked for."""

    scene: Gaussians
    camera: Camera
    display: Display
    rays: Tensor | None = None
    """The rays of a distorting lens, which is never zoomed out."""

    def image(self, background: Sequence[float] | Tensor) -> Image:
        """Colour, alpha and depth at the camera's size."""
        display, camera = self.display, self._drawn_camera()
        sides = [
            render_through(self.scene, camera, look.method, background, look.subpixels, self.rays)
            for look in (display.look, display.right)
            if look is not None
        ]
        planes = [[self._enlarged(p) for p in (side.rgb, side.alpha, side.depth)] for side in sides]
        if len(sides) == 2:
            column = round(display.split * self.camera.width)
            for left, right in zip(*planes, strict=True):
                left[:, column:] = right[:, column:]
        return Image(*planes[0])

    def sampling_rate(self) -> Tensor:
        """Training's finest sampling against this view's, [H, W], on a log scale from 0 to 1.

        At 0.5 they are equal. At 0 this view is 16 times finer than training ever saw, and at 1 it
        is 16 times coarser. Empty pixels, and scenes without sampling rates, give 0.
        """
        scene, camera = self.scene, self._drawn_camera()
        if scene.sampling_rates is None:
            return scene.means.new_zeros(self.camera.height, self.camera.width)
        viewmat = camera.viewmat.to(scene.means)
        local = scene.means @ viewmat[:3, :3].T + viewmat[:3, 3]
        distances = local[:, 2].abs() if camera.projection == "pinhole" else local.norm(dim=1)
        ratios = scene.sampling_rates * distances / float(camera.K.diagonal()[:2].max())
        shades = (ratios.log2() / _RATE_OCTAVES).clamp(-0.5, 0.5)
        painted = replace(scene, sh=(shades / SH_C0)[:, None, None].repeat(1, 1, 3))
        image = replace(self, scene=painted).image((0.0, 0.0, 0.0))
        return (image.rgb[..., 0] / image.alpha.clamp_min(1e-6)).clamp(0, 1)

    def _drawn_camera(self) -> Camera:
        camera, projection, zoom = self.camera, self.display.projection, self.display.zoom_out
        width, height = camera.width, camera.height
        if camera.projection == "pinhole" and projection != "pinhole":
            half_turn = max(width, height) if projection == "fisheye" else min(width / 2, height)
            focal = half_turn / math.pi
            K = torch.tensor([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1.0]])
            camera = replace(camera, K=K, projection=projection)
        return replace(camera.scaled(1 / zoom), width=-(-width // zoom), height=-(-height // zoom))

    def _enlarged(self, plane: Tensor) -> Tensor:
        zoom = self.display.zoom_out
        if zoom == 1:
            return plane
        plane = plane.repeat_interleave(zoom, dim=0).repeat_interleave(zoom, dim=1)
        return plane[: self.camera.height, : self.camera.width]


def cropped(scene: Gaussians, box: Box | None) -> Gaussians:
    """The scene, transparent outside the box, which is quicker than copying what is inside."""
    if box is None:
        return scene
    return replace(scene, opacities=scene.opacities * box.contains(scene.means))


def count_in(scene: Gaussians, box: Box | None) -> int:
    return len(scene) if box is None else int(box.contains(scene.means).sum())


def to_bytes(colours: Tensor) -> np.ndarray:
    return (colours * 255).add_(0.5).clamp_(0, 255).to(torch.uint8).cpu().numpy()
