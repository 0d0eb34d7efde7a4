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
from aa_gaussians.method import ADAPTIVE_VARIANCE, SMOOTHING_VARIANCE, Method
from aa_gaussians.native import backend
from aa_gaussians.native.backend import share

FIELDS = ("means", "quats", "scales", "opacities", "sh")
"""A Gaussian's parameters, in the order in which the native code takes them."""

VIEW_GRADIENTS = 15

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
        try:
            self.native = self._pool.pop()
        except IndexError:
            self.native = self.module.Rasterizer(
                lambda size: share(torch.empty(size, dtype=torch.uint8, device=device))
            )

    def __del__(self) -> None:
        if hasattr(self, "native") and len(self._pool) < _MOST_IDLE:
            self._pool.append(self.native)

    def context(self) -> Any:
        return backend.context(self.module, self.device)

    def scene(self, fields: Sequence[Tensor], rates: Tensor | None, raw: bool = False) -> Any:
        """Binds contiguous FIELDS. If `raw`, scales are logarithms and opacities logits."""
        count, sh_count = fields[-1].shape[:2]
        return self.module.Scene([share(f) for f in fields], share(rates), count, sh_count, raw)

    def gradients(self, fields: Sequence[Tensor]) -> Any:
        return self.module.Gradients([share(field) for field in fields])

    def image(self, *parts: Tensor) -> Any:
        """Binds rgb alone, or rgb, alpha and depth."""
        return self.module.Image(*map(share, parts))

    def view(self, camera: Camera, method: Method, background: Sequence[float]) -> Any:
        viewmat, K = (matrix.double().numpy(force=True) for matrix in (camera.viewmat, camera.K))
        rotation, translation = viewmat[:3, :3], viewmat[:3, 3]
        inverse = np.linalg.inv(rotation)
        geometry = (rotation.flat, translation, inverse.flat, -inverse @ translation)
        adaptive = method.name == "aaa" and method.filter_3d
        filter_name = "adaptive" if adaptive else "smoothing" if method.smooths else "none"
        return self.module.View(
            geometry=[*np.concatenate(geometry).tolist(), K[0, 0], K[1, 1], K[0, 2], K[1, 2]],
            width=int(camera.width),
            height=int(camera.height),
            projection=self.module.Projection[camera.projection],
            background=background,
            policy=self.module.Policy[_policy(method, camera)],
            filter=self.module.Filter[filter_name],
            filter_variance=ADAPTIVE_VARIANCE if adaptive else SMOOTHING_VARIANCE,
            screen_variance=method.screen_variance,
            compensate=method.name == "mip",
            culling=method.culling,
        )


def _policy(method: Method, camera: Camera) -> str:
    if camera.projection != "pinhole":
        if method.name != "aaa" or not (method.evaluate_3d and method.sort_per_pixel):
            raise ValueError(
                f"camera.projection {camera.projection!r} needs method 'aaa' with its 3D "
                "evaluation and sort; the other methods splat through a pinhole"
            )
        return "aaa_wide"
    if method.name != "aaa":
        return "analytic" if method.name == "analytic" else "mip"
    if method.evaluate_3d:
        return "aaa" if method.sort_per_pixel else "aaa_unsorted"
    return "aaa_flat" if method.sort_per_pixel else "mip"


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
