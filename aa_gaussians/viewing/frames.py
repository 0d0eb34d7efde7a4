"""What a viewer shows, given the state of its controls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from aa_gaussians.camera import Camera, Projection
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


@dataclass(frozen=True)
class Settings:
    """How a frame is put together."""

    look: Look
    right: Look | None = None
    """Shown to the right of `split`, a fraction of the width."""
    split: float = 0.5
    zoom_out: int = 1
    """Draw this many times smaller, then enlarge the pixels."""
    projection: Projection = "pinhole"
    """Replaces a pinhole camera. A fisheye spans 180 degrees across the longer side."""

    def hurried(self) -> Settings:
        """The same without sub-pixels, which would cost a small preview as much as a full frame."""
        right = self.right and replace(self.right, subpixels=1)
        return replace(self, look=replace(self.look, subpixels=1), right=right)


@dataclass(frozen=True)
class Frame:
    """One view of a scene, from which each output is drawn when it is asked for."""

    scene: Gaussians
    camera: Camera
    settings: Settings
    rays: Tensor | None = None
    """The rays of a distorting lens, which is never zoomed out."""

    def image(self, background: Sequence[float] | Tensor) -> Image:
        """Colour, alpha and depth at the camera's size."""
        settings, camera = self.settings, self._drawn_camera()
        sides = [
            render_through(self.scene, camera, look.method, background, look.subpixels, self.rays)
            for look in (settings.look, settings.right)
            if look is not None
        ]
        planes = [[self._enlarged(p) for p in (side.rgb, side.alpha, side.depth)] for side in sides]
        if len(sides) == 2:
            column = round(settings.split * self.camera.width)
            for left, right in zip(*planes, strict=True):
                left[:, column:] = right[:, column:]
            if 0 < column < self.camera.width:
                planes[0][0][:, column] = 0.5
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
        camera, projection, zoom = self.camera, self.settings.projection, self.settings.zoom_out
        width, height = camera.width, camera.height
        if camera.projection == "pinhole" and projection != "pinhole":
            fx, fy = width / 2 / math.pi, height / math.pi
            if projection == "fisheye":
                fx = fy = max(width, height) / math.pi
            K = torch.tensor([[fx, 0, width / 2], [0, fy, height / 2], [0, 0, 1.0]])
            camera = replace(camera, K=K, projection=projection)
        return replace(camera.scaled(1 / zoom), width=-(-width // zoom), height=-(-height // zoom))

    def _enlarged(self, plane: Tensor) -> Tensor:
        zoom = self.settings.zoom_out
        if zoom == 1:
            return plane
        plane = plane.repeat_interleave(zoom, dim=0).repeat_interleave(zoom, dim=1)
        return plane[: self.camera.height, : self.camera.width]


def inside_box(scene: Gaussians, rotation: Tensor, centre: Tensor, size: Tensor) -> Tensor:
    """Which Gaussians have their centre in a box whose axes are the columns of `rotation`, [N]."""
    local = (scene.means - centre.to(scene.means)) @ rotation.to(scene.means)
    return (local.abs() < size.to(local) / 2).all(dim=1)


def showing(scene: Gaussians, shown: Tensor) -> Gaussians:
    """The scene with the other Gaussians transparent, which is quicker than copying these."""
    return replace(scene, opacities=scene.opacities * shown)
