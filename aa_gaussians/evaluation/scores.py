"""PSNR, SSIM and LPIPS of one image."""

from __future__ import annotations

import math
from typing import Literal

from torch import Tensor

from aa_gaussians.evaluation.lpips import Lpips
from aa_gaussians.native.loss import ssim

SMALLEST_SSIM_SIDE = 6
"""The window reaches five pixels, and is reflected at the border."""
SMALLEST_LPIPS_SIDE = 32


def psnr(image: Tensor, truth: Tensor, mask: Tensor | None = None) -> float:
    """In dB, for a peak of 1, over the pixels that `mask` [H, W] keeps. Nothing is clamped.

    Equal images score 200, as JSON has no infinity.
    """
    errors = (image.detach().cpu().double() - truth.detach().cpu().double()).square()
    error = float((errors if mask is None else errors[mask.cpu()]).mean())
    return -10 * math.log10(max(error, 1e-20))


def image_scores(
    image: Tensor,
    truth: Tensor,
    mask: Tensor | None,
    lpips: Lpips | None,
    border: Literal["mirror", "zeros"] = "mirror",
) -> dict[str, float]:
    """Scores of [H, W, 3] images in [0, 1], over the pixels that `mask` keeps.

    A score that the image is too small or too masked for is left out.
    """
    kept = 1.0 if mask is None else float(mask.float().mean())
    if kept == 0:
        return {}
    if mask is not None:
        image, truth = image * mask[..., None], truth * mask[..., None]
    scores = {"psnr": psnr(image, truth, mask)}
    side = min(image.shape[:2])
    if side >= SMALLEST_SSIM_SIDE:
        scores["ssim"] = (
            ssim(image, truth, border) if mask is None else _masked_ssim(image, truth, mask)
        )
    if lpips is not None and side >= SMALLEST_LPIPS_SIDE:
        scores["lpips"] = lpips(image, truth) / kept  # blanked pixels are equal, and add nothing
    return scores


def _masked_ssim(image: Tensor, truth: Tensor, mask: Tensor) -> float:
    from torchmetrics.functional.image import structural_similarity_index_measure

    _, per_pixel = structural_similarity_index_measure(
        _batch(image), _batch(truth), data_range=1.0, return_full_image=True
    )
    return float(per_pixel[0][:, mask].mean())


def _batch(image: Tensor) -> Tensor:
    return image.permute(2, 0, 1)[None]
