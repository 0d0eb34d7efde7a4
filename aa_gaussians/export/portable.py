"""A trained scene in the form that a file should hold."""

from __future__ import annotations

from dataclasses import replace

from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method

_FAINTEST = 1 / 255


def needs_rates(method: Method | None) -> bool:
    """Whether the method's filter depends on the view, so that it cannot be baked."""
    return method is not None and method.name == "aaa" and method.filter_3d


def portable(scene: Gaussians, lossless: bool = False) -> Gaussians:
    """The scene with its 3D filter baked in where that can be done, less what no view shows.

    With `lossless`, values stay unfiltered and keep their sampling rates.
    """
    if not lossless and not needs_rates(scene.method):
        smooths = (scene.method or Method()).smooths
        scene = scene.baked() if smooths else scene
        scene = replace(scene, sampling_rates=None, lowest_rates=None)
    kept = scene.finite_rows()
    if broken := int((~kept).sum()):
        print(f"Left out {broken:,} Gaussians with non-finite values.")
    if not lossless:
        kept &= scene.opacities >= _FAINTEST
    if not kept.any():
        raise ValueError("there is no visible Gaussian to write")
    return scene if kept.all() else scene[kept]


def viewer_note(method: Method | None) -> str | None:
    """One line of warning if no other viewer knows the method."""
    if method is None or method.name not in ("analytic", "aaa"):
        return None
    return (
        f"Other viewers do not know {method.name} and will draw this file differently: open it "
        "with `aa-gaussians view`, or adapt it with `aa-gaussians export --for`."
    )
