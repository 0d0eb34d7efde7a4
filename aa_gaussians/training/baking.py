"""Folding a method's 3D filter into a scene's sizes and opacities, and taking it out again."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method

_MOST_OPAQUE = 0.999
_FLOORS = (2.0, 1.0, 0.5, 0.25, 0.1, 0.03, 0.01, 1e-3, 1e-4)
"""Least variances to try, as multiples of the filter's. A wider Gaussian is dimmed less by it."""


def with_filter(scene: Gaussians) -> Gaussians:
    """The scene as its filter leaves it, with no rates. An adaptive one is taken face on."""
    method, rates = scene.method or Method(), scene.sampling_rates
    plain = replace(scene, sampling_rates=None, lowest_rates=None)
    if method.filter == "none" or rates is None:
        return plain
    if method.smooths:
        return scene.baked()
    scales = (scene.scales.square() + method.filter_variance / rates[:, None].square()).sqrt()
    return replace(plain, scales=scales, opacities=scene.opacities * _face(scene.scales, scales))


def without_filter(scene: Gaussians, method: Method, rates: Tensor) -> Gaussians:
    """Gaussians that look most like these once the method's filter is applied at those rates.

    A filter would all but erase a flat Gaussian, so those are thickened as far as they need.
    """
    start = replace(scene, method=method, sampling_rates=rates, lowest_rates=None)
    if method.filter == "none":
        return start
    added = method.filter_variance / rates[:, None].square()
    remaining, best = scene.scales.square() - added, start
    for floor in _FLOORS:
        scales = remaining.maximum(floor * added).sqrt()
        shown = with_filter(replace(start, scales=scales, opacities=rates.new_ones(len(rates))))
        opacities = scene.opacities * _face(scene.scales, shown.scales) / shown.opacities
        if best is not start:
            possible = opacities <= 1
            scales = scales.where(possible[:, None], best.scales)
            opacities = opacities.where(possible, best.opacities)
        best = replace(start, scales=scales, opacities=opacities.nan_to_num(0))
    return replace(best, opacities=best.opacities.clamp_max(_MOST_OPAQUE))


def _face(scales: Tensor, widened: Tensor) -> Tensor:
    """The share of the widened Gaussians' area, seen face on, that the first ones have."""
    return (scales / widened).nan_to_num(1.0).topk(2, dim=1).values.prod(dim=1)
