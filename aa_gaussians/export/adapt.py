"""Starting points for a viewer that draws Gaussians differently from how they were trained."""

from __future__ import annotations

from dataclasses import replace

from aa_gaussians.export.portable import baked, needs_rates
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method
from aa_gaussians.training.baking import with_filter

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
    if needs_rates(model.method):
        model = with_filter(model)
    return replace(model, sampling_rates=None, lowest_rates=None, method=viewer)
