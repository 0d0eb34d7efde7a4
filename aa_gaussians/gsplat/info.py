"""The third result of `rasterization`, and the gradients that gsplat's strategies read from it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from aa_gaussians.gsplat.projection import Projected
from aa_gaussians.native.rasterizer import SCREEN_GRADIENTS, TILE

_OF_EACH_GAUSSIAN = ("radii", "means2d", "depths", "conics", "opacities")
_TILE_LISTS = ("tiles_per_gauss", "isect_ids", "flatten_ids", "isect_offsets")


class Info(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        if key in _TILE_LISTS:
            raise KeyError(
                f"aa_gaussians.gsplat does not support info[{key!r}], gsplat's tile list"
            )
        raise KeyError(key)


def gather(
    views: Sequence[Projected],
    shape: Sequence[int],
    size: tuple[int, int],
    packed: bool,
    absgrad: bool,
) -> tuple[Info, Sequence[Tensor | None]]:
    """The info of `views`, which fill `shape`: the batch's sizes, then the number of cameras.

    Also returns, for each view, what `rasterize` takes as `screen` to fill means2d's gradients.
    """
    info, cameras = Info(batch_ids=None, camera_ids=None, gaussian_ids=None), shape[-1]
    rows: tuple[Tensor, ...] | None = None
    if packed:
        rows = torch.stack([view.seen for view in views]).nonzero(as_tuple=True)
        info.update(batch_ids=rows[0] // cameras, camera_ids=rows[0] % cameras)
        info.update(gaussian_ids=rows[1])
    for name in _OF_EACH_GAUSSIAN:
        values = torch.stack([getattr(view, name) for view in views])
        info[name] = values.unflatten(0, shape) if rows is None else values[rows]
    width, height = size
    info.update(width=width, height=height, n_cameras=cameras, n_batches=math.prod(shape[:-1]))
    info.update(tile_size=TILE, tile_width=-(-width // TILE), tile_height=-(-height // TILE))
    if not info["means2d"].requires_grad:
        return info, [None] * len(views)
    from_kernels: list[Tensor] = []
    info["means2d"] = _Withhold.apply(info["means2d"], from_kernels)
    screens = (len(views), len(views[0].seen), SCREEN_GRADIENTS)
    return info, _Report.apply(info["means2d"], screens, rows, absgrad, from_kernels).unbind()


class _Report(torch.autograd.Function):
    """Hands the kernels' screen gradients to means2d, as if the image had been drawn from it."""

    @staticmethod
    def forward(
        ctx: Any,
        means2d: Tensor,
        shape: tuple[int, ...],
        rows: tuple[Tensor, ...] | None,
        absgrad: bool,
        from_kernels: list[Tensor],
    ) -> Tensor:
        ctx.means2d, ctx.rows, ctx.absgrad, ctx.from_kernels = means2d, rows, absgrad, from_kernels
        return means2d.new_zeros(()).expand(shape)

    @staticmethod
    def backward(ctx: Any, screens: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.rows is None:
            screens = screens.reshape(*ctx.means2d.shape[:-1], SCREEN_GRADIENTS)
        else:
            screens = screens[ctx.rows]
        if ctx.absgrad:
            ctx.means2d.absgrad = screens[..., 2:].contiguous()
        ctx.from_kernels[:] = [screens[..., :2].contiguous()]
        return ctx.from_kernels[0], None, None, None, None


class _Withhold(torch.autograd.Function):
    """The kernels have passed that gradient on to the means already, so it must stop here.

    What a user's own loss on means2d adds to it goes through.
    """

    @staticmethod
    def forward(ctx: Any, means2d: Tensor, from_kernels: list[Tensor]) -> Tensor:
        ctx.from_kernels = from_kernels
        return means2d.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None]:
        if not ctx.from_kernels:
            return gradient, None
        reported = ctx.from_kernels.pop()
        return None if gradient is reported else gradient - reported, None
