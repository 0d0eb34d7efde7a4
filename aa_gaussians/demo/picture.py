"""The demo's picture: each way of drawing the scene at each zoom, under the ray-traced truth."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.demo.scene import trace
from aa_gaussians.evaluation.scores import psnr
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.rendering.render import render
from aa_gaussians.viewing.lenses import Subpixels

_ZOOMS = {"4x closer": 4.0, "as trained": 1.0, "1/2": 1 / 2, "1/4": 1 / 4, "1/8": 1 / 8}
_CELL, _LEFT, _TOP = 256, 110, 30
_WHITE = (1.0, 1.0, 1.0)


def comparison(rows: dict[str, tuple[Gaussians, Subpixels]], camera: Camera) -> Image.Image:
    """A table of a square view's images, enlarged to one size and labelled with their PSNR."""
    size = (_LEFT + _CELL * len(_ZOOMS), _TOP + _CELL * (len(rows) + 1))
    sheet = Image.new("RGB", size, "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(17)
    for row, name in enumerate(["ray traced", *rows]):
        pen.text((8, _TOP + _CELL * (row + 0.5)), name, "black", font, "lm")
    for column, (title, zoom) in enumerate(_ZOOMS.items()):
        left, view = _LEFT + _CELL * column, _zoomed(camera, zoom)
        pen.text((left + _CELL / 2, _TOP / 2), title, "black", font, "mm")
        rgba = trace(view, samples=math.ceil(3 / min(zoom, 1)))
        truth = 1 + (rgba[..., :3] - 1) * rgba[..., 3:]
        sheet.paste(_enlarged(truth), (left, _TOP))
        for row, (scene, subpixels) in enumerate(rows.values(), start=1):
            image = render(scene, view, None, _WHITE, subpixels).rgb.clamp(0, 1).cpu()
            top = _TOP + _CELL * row
            sheet.paste(_enlarged(image), (left, top))
            place, label = (left + 6, top + 6), f"{psnr(image, truth):.1f} dB"
            pen.text(place, label, "black", font, stroke_width=3, stroke_fill="white")
    return sheet


def _zoomed(camera: Camera, zoom: float) -> Camera:
    """Zooming out shrinks the image. Zooming in crops it, low and to the left, on the fence."""
    view = camera.scaled(zoom)
    if zoom <= 1:
        return view
    K = view.K.clone()
    K[:2, 2] -= torch.tensor([0.25 * view.width, 0.55 * view.height])
    return replace(camera, K=K)


def _enlarged(rgb: Tensor) -> Image.Image:
    pixels = (rgb * 255).round().to(torch.uint8).numpy()
    return Image.fromarray(pixels).resize((_CELL, _CELL), Image.Resampling.NEAREST)
