"""One training step as native calls: render, loss, backward and Adam."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.method import Method
from aa_gaussians.native.backend import share
from aa_gaussians.native.loss import photometric_loss
from aa_gaussians.native.rasterizer import FIELDS, VIEW_GRADIENTS, Rasterizer, viewmat_gradient
from aa_gaussians.training.parameters import Parameters

Reduce = Callable[[Tensor], None]
Correct = Callable[[Tensor], Tensor]


class FusedStep:
    """Binds one set of parameters to the kernels.

    Alone, the backward kernel applies Adam itself, and gradients never reach memory. With
    `reduce` they are stored, summed over the ranks, and then applied by the same code.
    """

    def __init__(self, rasterizer: Rasterizer, parameters: Parameters, reduce: Reduce | None):
        self.rasterizer, self.parameters, self._reduce = rasterizer, parameters, reduce
        values = [parameters.values[name] for name in FIELDS]
        self._scene = rasterizer.scene(values, parameters.rates[0], raw=True)
        self.optimizer = rasterizer.module.Optimizer(
            [share(parameters.moments[name].view(torch.uint32)) for name in FIELDS]
        )
        self._sink, self._statistics = self.optimizer, parameters.statistics
        if reduce is not None:
            shapes = [tensor.shape for tensor in (*values, parameters.statistics)]
            self._exchanged = values[0].new_empty(sum(shape.numel() for shape in shapes))
            parts = self._exchanged.split([shape.numel() for shape in shapes])
            self._sink = rasterizer.gradients(parts[:-1])
            self._statistics = parts[-1].view(shapes[-1])
        self._images = values[0].new_empty(2, 0)

    def __call__(
        self,
        camera: Camera,
        method: Method,
        target: Tensor,
        background: Sequence[float],
        mask: Tensor | None,
        ssim_weight: float,
        correct: Correct | None,
    ) -> Tensor:
        rasterizer = self.rasterizer
        native, context = rasterizer.native, rasterizer.context()
        view = rasterizer.view(camera, method, background)
        rgb, d_rgb = self._image_pair(camera)
        d_view = rgb.new_empty(VIEW_GRADIENTS) if camera.viewmat.requires_grad else None
        image = rasterizer.image(rgb)
        if self._reduce is not None:
            self._statistics.zero_()

        while True:
            native.forward(context, self._scene, view, image, keep=True)
            if correct is None:
                loss = photometric_loss(rgb, target, background, mask, ssim_weight, d_rgb)
            elif native.fitted():  # the correction's own gradients must be added only once
                with torch.enable_grad():
                    leaf = rgb.detach().requires_grad_()
                    corrected = correct(leaf)
                d_shown = corrected.new_empty(corrected.shape)
                loss = photometric_loss(corrected, target, background, mask, ssim_weight, d_shown)
                corrected.backward(d_shown)
                assert leaf.grad is not None
                d_rgb = leaf.grad.contiguous()
            else:
                continue
            native.backward(
                context,
                self._scene,
                image,
                rasterizer.image(d_rgb),
                into=self._sink,
                statistics=share(self._statistics),
                view_gradients=share(d_view),
            )
            if native.fitted():
                break

        if self._reduce is not None:
            self._reduce(self._exchanged)
            self.parameters.statistics.add_(self._statistics)
            self.optimizer.apply(context, self._scene, self._sink)
        if d_view is not None:
            camera.viewmat.backward(viewmat_gradient(camera.viewmat, d_view))
        return loss

    def _image_pair(self, camera: Camera) -> Any:
        size = camera.height * camera.width * 3
        if self._images.shape[1] < size:
            self._images = self._images.new_empty(2, size)
        return self._images[:, :size].view(2, camera.height, camera.width, 3).unbind()
