"""The native rasterizer in terms of tensors. `render` and the training step are built on it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.method import Method
from aa_gaussians.native import backend
from aa_gaussians.native.backend import share

FIELDS = ("means", "quats", "scales", "opacities", "sh")
"""A Gaussian's parameters, in the order in which the native code takes them."""

_CONSTANTS = backend.load("portable")  # every build has this one, and all agree
TILE: int = _CONSTANTS.TILE
VIEW_GRADIENTS: int = _CONSTANTS.VIEW_GRADIENTS
SCREEN_GRADIENTS: int = _CONSTANTS.SCREEN_GRADIENTS

# Fresh scratch memory would cost a CPU frame more in page faults than the frame itself.
_idle: defaultdict[tuple[ModuleType, Any], list[Any]] = defaultdict(list)
_MOST_IDLE = 2


class Rasterizer:
    """A native rasterizer, borrowed for as long as this object lives."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.module = backend.module_for(device)
        # Work may still be queued on a rasterizer's memory, so it stays with its stream.
        place = torch.cuda.current_stream(device) if device.type == "cuda" else device
        self._pool = _idle[self.module, place]
        self._most_idle = _MOST_IDLE  # the module's names may be gone by the time this is deleted
        try:
            self.native = self._pool.pop()
        except IndexError:
            self.native = self.module.Rasterizer(
                lambda size: share(torch.empty(size, dtype=torch.uint8, device=device))
            )

    def __del__(self) -> None:
        if hasattr(self, "native") and len(self._pool) < self._most_idle:
            self._pool.append(self.native)

    def context(self) -> Any:
        return backend.context(self.module, self.device)

    def scene(self, fields: Sequence[Tensor], rates: Tensor | None, raw: bool = False) -> Any:
        """Binds contiguous FIELDS. If `raw`, scales are logarithms and opacities logits."""
        shapes, sh = [share(field) for field in fields[:-1]], fields[-1]
        others = (share(rates), *sh.shape[:2], raw)
        if sh.dtype == torch.float16 and self.module.READS_HALF_SH:
            return self.module.Scene([*shapes, None], *others, share(sh.view(torch.uint16)))
        return self.module.Scene([*shapes, share(sh.float())], *others)

    def gradients(self, fields: Sequence[Tensor]) -> Any:
        return self.module.Gradients([share(field) for field in fields])

    def image(self, *parts: Tensor) -> Any:
        """Binds rgb alone, or rgb, alpha and depth."""
        return self.module.Image(*map(share, parts))

    def features(self, values: Tensor, image: Tensor) -> Any:
        """Binds contiguous features [N, C] and their image [H, W, C], or the gradients of both."""
        return self.module.Features(share(values), share(image), values.shape[1])

    def view(self, camera: Camera, method: Method, background: Sequence[float]) -> Any:
        viewmat, K = (matrix.double().numpy(force=True) for matrix in (camera.viewmat, camera.K))
        rotation, translation = viewmat[:3, :3], viewmat[:3, 3]
        inverse = np.linalg.inv(rotation)
        return self.module.View(
            to_camera=rotation.tolist(),
            translation=translation.tolist(),
            to_world=inverse.tolist(),
            position=(-inverse @ translation).tolist(),
            focal=(K[0, 0], K[1, 1]),
            centre=(K[0, 2], K[1, 2]),
            near=camera.near,
            width=int(camera.width),
            height=int(camera.height),
            projection=self.module.Projection[camera.projection],
            background=background,
            policy=method.policy(camera.projection),
            filter=self.module.Filter[method.filter],
            filter_variance=method.filter_variance,
            screen_variance=method.screen_variance,
            compensate=method.traits.compensate,
            culling=method.culling,
        )


def viewmat_gradient(viewmat: Tensor, view_gradients: Tensor) -> Tensor:
    """Folds the kernels' gradients for rotation, translation and position into one, [4, 4]."""
    matrix = viewmat.detach().double()
    d_rotation, d_translation, d_position = view_gradients.to(matrix).split([9, 3, 3])
    inverse = torch.linalg.inv(matrix[:3, :3])
    through_position = -inverse.T @ d_position
    result = torch.zeros_like(matrix)
    result[:3, :3] = d_rotation.view(3, 3) + through_position.outer(-inverse @ matrix[:3, 3])
    result[:3, 3] = d_translation + through_position
    return result.to(viewmat.dtype)
