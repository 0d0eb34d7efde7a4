"""The full model, as the truth that an export is fitted to and scored against."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.captures.lengths import viewing_distance
from aa_gaussians.evaluation.scores import psnr
from aa_gaussians.export.backdrop import views_of_backdrop
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.rendering.render import Image, average_down, render

_NUDGE = 0.03
"""Views are moved off the cameras' poses by about this fraction of their distance to the scene."""
_SCORED_VIEWS = 12
_FITTED_VIEWS, _VIEWS_PER_BACKDROP = 600, 64
_FILLED, _VARIETY_WHEN_FILLED = 0.9, 0.2
_CACHE_BYTES, _PIXEL_BYTES = 1 << 30, 8


def overall(psnrs: Tensor) -> float:
    """The PSNR of the views' mean error, which a view that happens to be empty hardly raises."""
    return float(-10 * (10 ** (-psnrs.double() / 10)).mean().log10())


class Original:
    """A model's own images, from views near some cameras.

    At level n a view has 2^n times fewer pixels along each side, and each of them is the mean of
    the model's pixels that it covers.
    """

    def __init__(self, model: Gaussians, cameras: Sequence[Camera]) -> None:
        self.model, self.cameras = model, cameras
        self.background = model.background or (0.0, 0.0, 0.0)
        self._cache: dict[int, Tensor] = {}
        self._room = _CACHE_BYTES

    def views(self, count: int, seed: int) -> list[Camera]:
        """Views spread over the cameras, each moved a little so that no two share their pixels."""
        generator = torch.Generator().manual_seed(seed)
        phase = float(torch.rand((), generator=generator))
        views = []
        for index in range(count):
            camera = self.cameras[int((index + phase) * len(self.cameras) / count)]
            viewmat = camera.viewmat.clone()
            viewmat[:3, 3] += _NUDGE * self._distance * torch.randn(3, generator=generator)
            views.append(replace(camera, viewmat=viewmat))
        return views

    def backdrop_views(self, others: int) -> list[Camera]:
        """The views of a sky, if there is one, to go with that many of the scene."""
        return self._of_backdrop * max(others // _VIEWS_PER_BACKDROP, 4)

    def backgrounds(self, count: int, generator: torch.Generator) -> Tensor:
        """Colours to put behind the scene, [count, 3], since a viewer's may be any.

        What shows through a scene that fills its views is an accident, and is given less weight.
        """
        colours = torch.rand(count, 3, generator=generator)
        return torch.tensor(self.background).float().lerp(colours, self._variety)

    def psnrs(self, scene: Gaussians, level: int = 0) -> Tensor:
        """The scene against the model, in each of some views that no fit sees."""
        scene = scene.to(self.model.means.device)
        scores = []
        for view, truth in self._scored:
            coarse = view.scaled(0.5**level)
            image = render(scene, coarse, background=self.background).rgb.clamp(0, 1)
            scores.append(psnr(image, average_down(truth.rgb, 1 << level).clamp(0, 1)))
        return torch.tensor(scores)

    def psnr(self, scene: Gaussians, level: int = 0) -> float:
        return overall(self.psnrs(scene, level))

    def lessons(self, level: int, seed: int) -> Iterator[tuple[Camera, Tensor, list[float]]]:
        """Views to fit to, without end: a camera, its image, and the colour behind the scene."""
        generator, side = torch.Generator().manual_seed(seed), 1 << level
        while True:
            for index in torch.randperm(len(self._fitted), generator=generator).tolist():
                view, rgba = self._fitted[index], self._rgba(index)
                # Each way to group the pixels is another view, for nothing.
                left, top = (
                    int(torch.randint(min(side, size - side + 1), (), generator=generator))
                    for size in (view.width, view.height)
                )
                K = view.K.clone()
                K[:2, 2] -= K.new_tensor([left, top])
                view = replace(view, K=K, width=view.width - left, height=view.height - top)
                rgba = rgba[top:, left:].float()
                rgba = average_down(rgba, side) if level else rgba
                behind = self.backgrounds(1, generator)[0]
                image = rgba[..., :3].addcmul(1 - rgba[..., 3:], behind.to(rgba))
                yield view.scaled(1 / side), image, behind.tolist()

    @cached_property
    def _variety(self) -> float:
        cover = torch.stack([image.alpha.mean() for _, image in self._scored]).median()
        return _VARIETY_WHEN_FILLED if cover > _FILLED else 1.0

    @cached_property
    def _distance(self) -> float:
        return viewing_distance(self.cameras, self.model.means)

    @cached_property
    def _of_backdrop(self) -> list[Camera]:
        return views_of_backdrop(self.model.to("cpu"))

    @cached_property
    def _fitted(self) -> list[Camera]:
        pixels = statistics.fmean(camera.width * camera.height for camera in self.cameras)
        affordable = min(_FITTED_VIEWS, int(_CACHE_BYTES / (_PIXEL_BYTES * pixels)))
        count = max(affordable, len(self.cameras))
        return self.views(count, seed=0) + self.backdrop_views(count)

    @cached_property
    def _scored(self) -> list[tuple[Camera, Image]]:
        views = self.views(_SCORED_VIEWS, seed=1)
        return [(view, render(self.model, view, background=self.background)) for view in views]

    def _rgba(self, index: int) -> Tensor:
        if index in self._cache:
            return self._cache[index]
        image = render(self.model, self._fitted[index])
        rgba = torch.cat([image.rgb, image.alpha[..., None]], dim=2).half()
        if rgba.nbytes <= self._room:
            self._cache[index], self._room = rgba, self._room - rgba.nbytes
        return rgba
