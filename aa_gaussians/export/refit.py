"""Fitting a changed scene to the full model's images."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice
from typing import Any

from aa_gaussians.export.original import Original
from aa_gaussians.export.portable import needs_rates
from aa_gaussians.export.progress import progress
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method
from aa_gaussians.training.fitter import Fitter
from aa_gaussians.training.recipe import Recipe

_ROUGH = 36
_RATES = {
    "means_lr": 1.6e-4,
    "colour_lr": 5e-3,
    "sh_lr": 1e-3,
    "opacity_lr": 0.05,
    "scale_lr": 0.02,
    "rotation_lr": 3.5e-3,
}
_RECIPE = replace(Recipe.fine_tune(), means_lr_by_size=0.75, means_lr_decay=0.3)


def pace_for(psnr: float) -> float:
    """The pace for a scene that already scores `psnr`. Full steps would shake a good one."""
    return min(max(10 ** ((_ROUGH - psnr) / 20), 0.1), 2.0)


def refit(
    scene: Gaussians,
    original: Original,
    steps: int,
    level: int = 0,
    pace: float = 1.0,
    settle: bool = True,
    seed: int = 0,
) -> Gaussians:
    """The same number of Gaussians, closer to the original at that level, on the CPU.

    `pace` multiplies the learning rates. They fall nearly to nothing by the end if the fit is to
    `settle`, and need not if another will follow.
    """
    if steps == 0:
        return scene
    method = scene.method or Method()
    keeps_rates = needs_rates(method) and scene.sampling_rates is not None
    # The fitter would filter again what is already baked in.
    drawn = method if keeps_rates else replace(method, filter_3d=False)
    rates: dict[str, Any] = {name: pace * rate for name, rate in _RATES.items()}
    recipe = replace(_RECIPE, final_lr_factor=0.02 if settle else 0.4, **rates)
    start = replace(scene, method=drawn).to(original.model.means.device)
    fitter = Fitter(start, original.cameras, drawn, recipe, steps)
    lessons = islice(original.lessons(level, seed), steps)
    for lesson in progress(lessons, f"Fitting {len(scene):,} Gaussians", steps):
        fitter.step(*lesson)
    fitted = fitter.scene().to("cpu")
    if not keeps_rates:
        fitted = replace(fitted, sampling_rates=None, lowest_rates=None)
    tensors: dict[str, Any] = fitted.tensors()
    return replace(scene, **tensors)[fitted.finite_rows()]
