"""Adaptive density control (Kerbl et al. 2023): divide where the screen gradient is large."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from aa_gaussians.gaussians import rotations
from aa_gaussians.method import Method
from aa_gaussians.training.parameters import Parameters
from aa_gaussians.training.recipe import Settings

MIN_OPACITY = 0.005
_RESET_OPACITY = 0.01
_LARGEST_CLONE = 0.01  # of the scene's extent; larger Gaussians split
_LARGEST_KEPT = 0.1
_SPLIT_SHRINK = 1.6
# Two halves, moved this many standard deviations along the long axis, look much like their parent.
_HALF_OFFSET, _HALF_LENGTH, _HALF_WIDTH, _HALF_OPACITY = 0.8, 0.6, 0.9, 0.7


def multiply(parameters: Parameters, copies: Tensor) -> tuple[Parameters, Tensor, Tensor]:
    """Each Gaussian `copies` times, side by side, which keeps them in spatial order.

    Also gives the new rows that have siblings, and the old row of each of those.
    """
    sources = torch.repeat_interleave(copies)
    rows = (copies[sources] > 1).nonzero()[:, 0]
    return parameters.take(sources), rows, sources[rows]


def densify(
    parameters: Parameters,
    settings: Settings,
    extent: float,
    cap: int,
    prune_large: bool,
    generator: torch.Generator,
) -> Parameters:
    size = parameters.values["scales"].amax(dim=1).exp()
    keep = parameters.values["opacities"].sigmoid() >= MIN_OPACITY
    plain, absolute, views = parameters.statistics.unbind(1)
    score = (absolute if settings.use_absgrad else plain) / views.clamp_min(1)
    divide = keep & (score >= settings.densify_grad_thresh)
    if prune_large:
        keep &= torch.where(divide, size / _SPLIT_SHRINK, size) <= _LARGEST_KEPT * extent
        divide &= keep
    if not keep.any():  # nothing could ever grow back
        return parameters
    room = max(cap - int(keep.sum()), 0)
    if divide.sum() > room:
        divide[(score * divide).argsort(descending=True, stable=True)[room:]] = False

    result, rows, parents = multiply(parameters, keep.long() + divide)
    result.statistics.zero_()
    if settings.split_long_axis:
        _halve(result, rows)
    else:
        large = size[parents] > _LARGEST_CLONE * extent
        result.restart_moments(rows[1::2])
        _scatter(result, rows[large], generator)
    return result


def _move(parameters: Parameters, rows: Tensor, deviations: Tensor) -> None:
    """Moves the means by that many standard deviations along their own axes."""
    values = parameters.values
    offsets = deviations * values["scales"][rows].exp()
    values["means"][rows] += (rotations(values["quats"][rows]) * offsets[:, None]).sum(dim=2)
    parameters.restart_moments(rows)


def _scatter(parameters: Parameters, rows: Tensor, generator: torch.Generator) -> None:
    _move(parameters, rows, torch.randn(len(rows), 3, generator=generator).to(rows.device))
    parameters.values["scales"][rows] -= math.log(_SPLIT_SHRINK)


def _halve(parameters: Parameters, rows: Tensor) -> None:
    scales, opacities = parameters.values["scales"], parameters.values["opacities"]
    longest = torch.eye(3, device=rows.device)[scales[rows].argmax(dim=1)]
    side = 1 - 2 * (torch.arange(len(rows), device=rows.device) % 2)
    _move(parameters, rows, _HALF_OFFSET * side[:, None] * longest)
    scales[rows] += torch.where(longest > 0, math.log(_HALF_LENGTH), math.log(_HALF_WIDTH))
    opacities[rows] = (_HALF_OPACITY * opacities[rows].sigmoid()).logit()


def reset_opacity(parameters: Parameters, method: Method) -> None:
    """Caps the opacity after the 3D filter, so that only what is needed grows back."""
    scene = parameters.scene(method)
    filtered = scene.baked().opacities if method.smooths else scene.opacities
    capped = (scene.opacities * _RESET_OPACITY / filtered).logit(eps=1e-6)
    logits = parameters.values["opacities"]
    logits.copy_(torch.where(filtered > _RESET_OPACITY, capped, logits))
    parameters.moments["opacities"].zero_()
