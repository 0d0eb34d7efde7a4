"""Gaussian splatting that stays right at any zoom and field of view."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aa_gaussians.camera import Camera as Camera
    from aa_gaussians.captures.reading import read_capture as read_capture
    from aa_gaussians.gaussians import Gaussians as Gaussians
    from aa_gaussians.method import Method as Method
    from aa_gaussians.rendering.render import Image as Image
    from aa_gaussians.rendering.render import render as render
    from aa_gaussians.rendering.render import render_features as render_features
    from aa_gaussians.training.fitter import Fitter as Fitter
    from aa_gaussians.training.recipe import Recipe as Recipe

# Torch takes seconds to import, so a name is only fetched when it is first used.
_MODULES = {
    "Camera": "camera",
    "Fitter": "training.fitter",
    "Gaussians": "gaussians",
    "Image": "rendering.render",
    "Method": "method",
    "Recipe": "training.recipe",
    "read_capture": "captures.reading",
    "render": "rendering.render",
    "render_features": "rendering.render",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
