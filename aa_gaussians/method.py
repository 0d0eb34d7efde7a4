"""The rendering methods: one row of traits for each, and the switches that a user may set."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

Filter = Literal["none", "smoothing", "adaptive"]

SMOOTHING_VARIANCE = 0.2
"""The smoothing filter adds this, over the squared sampling rate, to each variance."""

ADAPTIVE_VARIANCE = 0.3
"""The same for the adaptive filter, which also widens with the distance from the camera."""


@dataclass(frozen=True)
class RayPolicies:
    """The further policies of a method that evaluates Gaussians along each pixel's ray."""

    wide: str  # through a fisheye or a panorama
    unsorted: str  # sort_per_pixel=False
    flat: str  # evaluate_3d=False
    flat_unsorted: str  # both


@dataclass(frozen=True)
class Traits:
    """All that the Python code knows about a method. Nothing else compares a method's name."""

    policy: str
    """The name of its kernels in cuda/methods/all.h, and of its function in the reference."""
    filter: Filter = "none"
    """Its 3D filter."""
    screen_variance: float | None = None
    """What it adds to a 2D covariance, in square pixels. With None, `filter_2d` does not apply."""
    compensate: bool = False
    """Whether a splat is dimmed as it is widened, so that it keeps its integral."""
    rays: RayPolicies | None = None
    antialiased: bool = True
    """Whether a splat file's anti-aliasing flag is set for it."""
    portable: bool = False
    """Whether other viewers can draw it."""
    command: str | None = None
    """Its name after `ns-train`, if it has one of its own."""
    published_strategy: Literal["adaptive", "mcmc"] = "adaptive"
    published_filter_3d: bool = True
    """These two are how its paper trains it."""
    least_psnr: float = 60
    """How closely the kernels must match the reference, in dB."""


TRAITS = {
    "mip": Traits(
        "mip",
        filter="smoothing",
        screen_variance=0.1,
        compensate=True,
        portable=True,
        command="mip-splatting",
    ),
    "analytic": Traits(
        "analytic",
        filter="smoothing",
        command="analytic-splatting",
        published_filter_3d=False,
        least_psnr=55,
    ),
    "aaa": Traits(
        "aaa",
        filter="adaptive",
        rays=RayPolicies("aaa_wide", "aaa_unsorted", "aaa_flat", "mip"),
        command="aaa-gaussians",
        published_strategy="mcmc",
        least_psnr=50,
    ),
    "classic": Traits("mip", screen_variance=0.3, antialiased=False, portable=True),
}

if TYPE_CHECKING:
    MethodName = str
else:  # command lines and menus offer these choices
    MethodName = Literal[tuple(TRAITS)]


@dataclass(frozen=True)
class Method:
    """A rendering method. The defaults are the full method; the switches are its ablations."""

    name: MethodName = "mip"
    filter_3d: bool = True
    """Apply the 3D filter (the adaptive filter, for aaa). classic never has one."""
    filter_2d: float | None = None
    """The variance in square pixels that mip (0.1) and classic (0.3) add on the screen."""
    sort_per_pixel: bool = True
    """aaa: blend each pixel in the order of its own ray, not by the depth of the centres."""
    evaluate_3d: bool = True
    """aaa: evaluate Gaussians along the ray, not as 2D splats."""
    culling: bool = True
    """Test Gaussians against each tile and block of pixels. Only speed depends on it."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name not in TRAITS:
            raise ValueError(f"method must be one of {tuple(TRAITS)}, not {self.name!r}")
        if self.filter_2d is not None and not 0 <= self.filter_2d < math.inf:
            raise ValueError(f"filter_2d must be a variance of 0 or more, not {self.filter_2d}")

    @staticmethod
    def of(method: MethodName | Method) -> Method:
        """The method itself, or the full method of that name."""
        return method if isinstance(method, Method) else Method(method)

    @property
    def traits(self) -> Traits:
        return TRAITS[self.name]

    @property
    def filter(self) -> Filter:
        """The 3D filter that applies."""
        return self.traits.filter if self.filter_3d else "none"

    @property
    def filter_variance(self) -> float:
        """What that filter adds, in squared sampling intervals."""
        return ADAPTIVE_VARIANCE if self.filter == "adaptive" else SMOOTHING_VARIANCE

    @property
    def screen_variance(self) -> float:
        """What is added to a splat's 2D covariance, in square pixels."""
        if self.traits.screen_variance is None:
            return 0.0
        return self.traits.screen_variance if self.filter_2d is None else self.filter_2d

    @property
    def smooths(self) -> bool:
        """Whether the view-independent 3D filter applies, which can be baked into a file."""
        return self.filter == "smoothing"

    def draws(self, projection: str) -> bool:
        """Whether the kernels draw that projection directly."""
        on_rays = self.traits.rays is not None and self.evaluate_3d and self.sort_per_pixel
        return projection == "pinhole" or on_rays

    def policy(self, projection: str = "pinhole") -> str:
        """The name of the kernels that draw this method through that projection."""
        if not self.draws(projection):
            able = [name for name, traits in TRAITS.items() if traits.rays]
            raise ValueError(
                f"camera.projection {projection!r} needs method {' or '.join(map(repr, able))} "
                "with its 3D evaluation and sort; the other methods splat through a pinhole"
            )
        rays = self.traits.rays
        if rays is None:
            return self.traits.policy
        if projection != "pinhole":
            return rays.wide
        if self.evaluate_3d:
            return self.traits.policy if self.sort_per_pixel else rays.unsorted
        return rays.flat if self.sort_per_pixel else rays.flat_unsorted
