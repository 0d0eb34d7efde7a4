"""The rendering methods and their switches."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, get_args

MethodName = Literal["mip", "analytic", "aaa", "classic"]

SMOOTHING_VARIANCE = 0.2
"""The 3D filter of mip and analytic adds this, over the squared sampling rate, to each variance."""

ADAPTIVE_VARIANCE = 0.3
"""The same for AAA's adaptive filter."""

_SCREEN_VARIANCE = {"mip": 0.1, "classic": 0.3, "analytic": 0.0, "aaa": 0.0}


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
        if self.name not in get_args(MethodName):
            raise ValueError(f"method must be one of {get_args(MethodName)}, not {self.name!r}")
        if self.filter_2d is not None and not 0 <= self.filter_2d < math.inf:
            raise ValueError(f"filter_2d must be a variance of 0 or more, not {self.filter_2d}")

    @staticmethod
    def of(method: MethodName | Method) -> Method:
        """The method itself, or the full method of that name."""
        return method if isinstance(method, Method) else Method(method)

    @property
    def screen_variance(self) -> float:
        """What is added to a splat's 2D covariance, in square pixels."""
        if self.filter_2d is None or self.name in ("analytic", "aaa"):
            return _SCREEN_VARIANCE[self.name]
        return self.filter_2d

    @property
    def smooths(self) -> bool:
        """Whether the view-independent 3D filter applies, which can be baked into a file."""
        return self.filter_3d and self.name in ("mip", "analytic")
