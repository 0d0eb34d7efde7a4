"""What a format can hold, and the nearest scene within that."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from aa_gaussians.formats.common import RangeError, middle_sizes
from aa_gaussians.gaussians import SH_C0, Gaussians

_ANY = (-math.inf, math.inf)
_FLAT = 16
"""A Gaussian this many times wider than the least size is as flat with that size as with less."""


@dataclass(frozen=True)
class Ranges:
    """The least and greatest values that a format's rounding takes in."""

    colour: tuple[float, float] = _ANY  # the constant SH term
    higher: tuple[float, float] = _ANY  # the other SH terms
    size: tuple[float, float] = (0, math.inf)

    def nearest(self, scene: Gaussians) -> tuple[Gaussians, list[str]]:
        """The nearest scene within these, and a phrase for each kind of value that had to move."""
        colour, higher = scene.sh[:, :1], scene.sh[:, 1:]
        dark, bright = (SH_C0 * limit + 0.5 for limit in self.colour)
        outside = {
            f"with a colour outside {dark:.3g} to {bright:.3g}": _outside(colour, *self.colour),
            f"with an SH term beyond {self.higher[1]:.2g}": _outside(higher, *self.higher),
            "with an opacity outside 0 to 1": _outside(scene.opacities, 0, 1),
            f"larger than {self.size[1]:.3g}": _outside(scene.scales, 0, self.size[1]),
            f"thinner than {self.size[0]:.2g}": self._too_small(scene.scales),
        }
        notes = [
            f"{count:,} Gaussian{'s' * (count > 1)} {kind}"
            for kind, count in outside.items()
            if count
        ]
        if not notes:
            return scene, []
        sh = torch.cat([colour.clamp(*self.colour), higher.clamp(*self.higher)], dim=1)
        opacities, scales = scene.opacities.clamp(0, 1), scene.scales.clamp(*self.size)
        return replace(scene, sh=sh, opacities=opacities, scales=scales), notes

    def _too_small(self, scales: Tensor) -> int:
        if not _outside(scales, self.size[0], math.inf):
            return 0
        small = scales.detach()[scales.amin(dim=1) < self.size[0]].cpu().numpy()
        return int((middle_sizes(small) < _FLAT * self.size[0]).sum())


def check_steps(steps: np.ndarray | float, scales: np.ndarray, name: str) -> None:
    """Refuse positions rounded to `steps` so coarse that most Gaussians would leave their place."""
    if len(scales) and np.mean(steps > 2 * scales.max(axis=1)) > 0.5:
        raise RangeError(
            f"{name} would round positions to steps of {np.median(steps):.2g}, which is more than "
            "the width of most of the Gaussians. Crop away the farthest ones, move the scene to "
            "the origin, or write a .ply"
        )


def _outside(values: Tensor, low: float, high: float) -> int:
    """How many rows have a value outside the limits."""
    if not values.numel() or (low, high) == _ANY:
        return 0
    rows = values.reshape(len(values), -1)
    return int(((rows.amin(dim=1) < low) | (rows.amax(dim=1) > high)).sum())
