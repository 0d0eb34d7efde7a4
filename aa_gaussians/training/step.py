"""One training step as native calls: render, objective, backward and Adam."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.method import Method
from aa_gaussians.native.backend import share
from aa_gaussians.native.rasterizer import FIELDS, VIEW_GRADIENTS, Rasterizer, viewmat_gradient
from aa_gaussians.training.objectives import Objective
from aa_gaussians.training.parameters import Parameters

Reduce = Callable[[Tensor], None]
"""Replaces a tensor by its sum over all ranks."""


class FusedStep:
    """Binds one set of parameters to the kernels.

    Usually the backward kernel applies Adam itself, and gradients never reach memory. They are
    stored first only if something must be added to them: other ranks' or a loss's own.
    """

    def __init__(self, rasterizer: Rasterizer, parameters: Parameters, reduce: Reduce | None):
        self.rasterizer, self.parameters, self._reduce = rasterizer, parameters, reduce
        values = [parameters.values[name] for name in FIELDS]
        self._scene = rasterizer.scene(values, parameters.rates[0], raw=True)
        self.optimizer = rasterizer.module.Optimizer(
            [share(parameters.moments[name].view(torch.uint32)) for name in FIELDS]
        )
        self._pixels = values[0].new_empty(0)

    def __call__(
        self, camera: Camera, method: Method, background: Sequence[float], objective: Objective
    ) -> Tensor:
        rasterizer, parameters = self.rasterizer, self.parameters
        native, context = rasterizer.native, rasterizer.context()
        view = rasterizer.view(camera, method, background)
        spare, *parts = self._images(camera, objective.needs_depth)
        d_view = spare.new_empty(VIEW_GRADIENTS) if camera.viewmat.requires_grad else None
        image = rasterizer.image(*parts)

        while True:
            native.forward(context, self._scene, view, image, keep=True)
            if not (objective.repeatable or native.fitted()):
                continue
            verdict = objective(parts, parameters, spare)
            stored = self._stored if self._reduce or verdict.d_values else None
            native.backward(
                context,
                self._scene,
                image,
                rasterizer.image(*verdict.d_image),
                into=stored.sink if stored else self.optimizer,
                statistics=share(stored.statistics.zero_() if stored else parameters.statistics),
                view_gradients=share(d_view),
            )
            if native.fitted():
                break

        if stored:
            for name, gradient in verdict.d_values.items():
                stored.gradients[name] += gradient
            if self._reduce:
                self._reduce(stored.whole)
            parameters.statistics.add_(stored.statistics)
            self.optimizer.apply(context, self._scene, stored.sink)
        if d_view is not None:
            camera.viewmat.backward(viewmat_gradient(camera.viewmat, d_view))
        return verdict.loss

    @cached_property
    def _stored(self) -> _StoredGradients:
        return _StoredGradients(self.rasterizer, self.parameters)

    def _images(self, camera: Camera, with_depth: bool) -> list[Tensor]:
        """Memory for rgb's gradient, for rgb, and perhaps for alpha and depth."""
        size = (camera.height, camera.width)
        shapes = [torch.Size(shape) for shape in [(*size, 3)] * 2 + [size] * 2 * with_depth]
        needed = sum(shape.numel() for shape in shapes)
        if len(self._pixels) < needed:
            self._pixels = self._pixels.new_empty(needed)
        return _carved(self._pixels[:needed], shapes)


class _StoredGradients:
    """A step's gradients and statistics in one block, so that ranks exchange them at once."""

    def __init__(self, rasterizer: Rasterizer, parameters: Parameters) -> None:
        shapes = [*(parameters.values[name].shape for name in FIELDS), parameters.statistics.shape]
        self.whole = parameters.statistics.new_empty(sum(shape.numel() for shape in shapes))
        *gradients, self.statistics = _carved(self.whole, shapes)
        self.gradients = dict(zip(FIELDS, gradients, strict=True))
        self.sink = rasterizer.gradients(gradients)


def _carved(memory: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    parts = memory.split([shape.numel() for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
