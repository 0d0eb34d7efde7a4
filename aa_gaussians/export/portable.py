"""A trained scene in the form that a file should hold."""

from __future__ import annotations

from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method
from aa_gaussians.training.baking import with_filter

_FAINTEST = 1 / 255


def needs_rates(method: Method | None) -> bool:
    """Whether the method's filter depends on the view, so that it cannot be baked."""
    return method is not None and method.filter == "adaptive"


def baked(scene: Gaussians) -> Gaussians:
    """The scene with its 3D filter baked in and no sampling rates, where that can be done."""
    return scene if needs_rates(scene.method) else with_filter(scene)


def drawable(scene: Gaussians, keep_faint: bool = False) -> Gaussians:
    """The scene less the Gaussians that no view shows. It says how many of those there were."""
    kept = scene.finite_rows()
    if broken := int((~kept).sum()):
        print(f"Left out {broken:,} Gaussians with non-finite values.")
    visible = kept & (baked(scene).opacities >= _FAINTEST)
    if not visible.any():
        raise ValueError("there is no visible Gaussian to write")
    if not keep_faint and (faint := int((kept & ~visible).sum())):
        print(f"Left out {faint:,} Gaussians that are too faint to be drawn.")
        kept = visible
    return scene if kept.all() else scene[kept]


def viewer_note(method: Method | None) -> str | None:
    """One line of warning if no other viewer knows the method."""
    if method is None or method.traits.portable:
        return None
    return (
        f"Other viewers do not know {method.name} and will draw this file differently: open it "
        "with `aa-gaussians view`, or adapt it with `aa-gaussians export --for`."
    )
