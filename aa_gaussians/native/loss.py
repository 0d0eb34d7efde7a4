"""The photometric loss, (1 - weight) L1 + weight (1 - SSIM) + L2, in one native pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from aa_gaussians.native import backend
from aa_gaussians.native.backend import share

_WINDOW = 11
_BLACK = (0.0, 0.0, 0.0)


def photometric_loss(
    image: Tensor,
    target: Tensor,
    background: Sequence[float] = _BLACK,
    mask: Tensor | None = None,
    ssim_weight: float = 0.2,
    gradient: Tensor | None = None,
    l2_weight: float = 0.0,
    gains: Tensor | None = None,
) -> Tensor:
    """The loss as a 0-d tensor. Its derivative by `image` is written to `gradient`, if given.

    `target` is float32 RGB, uint8 RGB, or uint8 straight RGBA to be laid over `background`.
    Pixels where `mask` is False count as equal. `gains` [H + 3 W] are a factor for each row, and
    then for each column and channel: the image is multiplied by both and clipped at 1. The gradient
    passes the clipping, so that what is too bright can still come back.
    """
    return _run(image, target, background, mask, ssim_weight, gradient, l2_weight, gains)[0]


def image_loss(
    image: Tensor,
    target: Tensor,
    background: Sequence[float] = _BLACK,
    mask: Tensor | None = None,
    ssim_weight: float = 0.2,
    l2_weight: float = 0.0,
) -> Tensor:
    """`photometric_loss` as a term of a loss in torch: gradients flow back to `image`."""
    gradient = torch.empty(image.shape, dtype=image.dtype, device=image.device)
    loss = photometric_loss(
        image.detach(), target, background, mask, ssim_weight, gradient, l2_weight
    )
    return _WithGradient.apply(image, loss, gradient)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, loss: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor, None, None]:
        return d_loss * ctx.saved_tensors[0], None, None


def ssim(a: Tensor, b: Tensor, border: Literal["mirror", "zeros"] = "mirror") -> float:
    """The SSIM of two float32 [H, W, 3] images in [0, 1].

    torchmetrics mirrors the images at their border, and the papers' code pads them with zeros.
    """
    if border == "zeros":
        return 1 - _run(a, b, _BLACK, None, 1.0, None)[0].item()
    rows, columns = (_mirrored(size, a.device) for size in a.shape[:2])
    a, b = (image.index_select(0, rows).index_select(1, columns) for image in (a, b))
    return 1 - _run(a, b, _BLACK, None, 1.0, None)[1].item()


def _mirrored(size: int, device: torch.device) -> Tensor:
    """Indices that pad an axis by half a window, mirrored about its first and last pixels."""
    index = torch.arange(-(_WINDOW // 2), size + _WINDOW // 2, device=device)
    last = size - 1
    return last - (index % max(2 * last, 1) - last).abs()


def _run(
    image: Tensor,
    target: Tensor,
    background: Sequence[float],
    mask: Tensor | None,
    ssim_weight: float,
    gradient: Tensor | None,
    l2_weight: float = 0.0,
    gains: Tensor | None = None,
) -> Tensor:
    height, width = image.shape[:2]
    for name, tensor in (("target", target), ("mask", mask)):
        if tensor is not None and tensor.shape[:2] != (height, width):
            raise ValueError(f"{name} is {list(tensor.shape)}, but the image {list(image.shape)}")
    module = backend.module_for(image.device)
    results = image.new_empty(2)
    module.loss(
        backend.context(module, image.device),
        width,
        height,
        share(image.contiguous()),
        share(target.contiguous()),
        target.shape[2] if target.dtype == torch.uint8 else 0,
        None if mask is None else share(mask.contiguous().view(torch.uint8)),
        background,
        ssim_weight,
        share(gradient),
        share(results),
        l2_weight,
        share(gains),
    )
    return results


def reference_loss(
    image: Tensor,
    target: Tensor,
    background: Sequence[float] = _BLACK,
    mask: Tensor | None = None,
    ssim_weight: float = 0.2,
    l2_weight: float = 0.0,
) -> Tensor:
    """`photometric_loss` in float64 torch: its oracle."""
    x, y = image.double(), target.double() / (255 if target.dtype == torch.uint8 else 1)
    if y.shape[2] == 4:
        y = torch.lerp(y.new_tensor(background), y[..., :3], y[..., 3:])
    if mask is not None:
        x, y = x * mask[..., None], y * mask[..., None]
    taps = torch.signal.windows.gaussian(_WINDOW, std=1.5, dtype=torch.float64)
    window = (taps.outer(taps) / taps.sum() ** 2)[None, None]
    mx, my, xx, yy, xy = (
        conv2d(t.permute(2, 0, 1)[:, None], window, padding="same")
        for t in (x, y, x * x, y * y, x * y)
    )
    brightness = (2 * mx * my + 0.01**2) / (mx * mx + my * my + 0.01**2)
    structure = (2 * (xy - mx * my) + 0.03**2) / (xx - mx * mx + yy - my * my + 0.03**2)
    dissimilarity = 1 - (brightness * structure).mean()
    pointwise = (1 - ssim_weight) * (x - y).abs() + l2_weight * (x - y).square()
    return pointwise.mean() + ssim_weight * dissimilarity
