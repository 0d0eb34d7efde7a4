"""Starting points for a viewer that draws Gaussians differently from how they were trained."""

from __future__ import annotations

from dataclasses import replace

from aa_gaussians.export.portable import baked, needs_rates
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method

VIEWERS = {
    "0.1": Method("mip", filter_3d=False),
    "0.3": Method("mip", filter_3d=False, filter_2d=0.3),
    "none": Method("classic"),
}
"""How each kind of viewer draws, by its 2D filter. Those with none dilate as 3DGS does."""


def draws_alike(first: Method, second: Method) -> bool:
    """Whether two methods give the same image of a scene whose 3D filter is baked in."""
    return (first.name, first.screen_variance) == (second.name, second.screen_variance)


def unadapted(model: Gaussians, viewer: Method) -> Gaussians:
    """What the viewer shows of the model's ordinary export, whose sampling rates it ignores."""
    return replace(baked(model), sampling_rates=None, lowest_rates=None, method=viewer)


def second_guess(model: Gaussians, viewer: Method) -> Gaussians:
    """The 3D filter left to the viewer's wide 2D one, or the adaptive one baked as seen face on."""
    if model.method and needs_rates(model.method) and model.sampling_rates is not None:
        added = model.method.filter_variance / model.sampling_rates[:, None].square()
        scales = (model.scales.square() + added).sqrt()
        face = (model.scales / scales).topk(2, dim=1).values.prod(dim=1)
        model = replace(model, scales=scales, opacities=model.opacities * face)
    return replace(model, sampling_rates=None, lowest_rates=None, method=viewer)
