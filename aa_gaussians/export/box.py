"""The box that a scene is cropped to."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Box:
    centre: Tensor  # [3]
    size: Tensor  # [3], the whole length of each side
    turn: Tensor  # [3, 3], whose columns are the box's axes

    @staticmethod
    def from_degrees(
        centre: Sequence[float], size: Sequence[float], degrees: Sequence[float] = (0, 0, 0)
    ) -> Box:
        """A box that is turned about the scene's x axis, then its y axis, then its z axis."""
        if not np.isfinite([*centre, *degrees]).all() or not all(side > 0 for side in size):
            raise ValueError(
                "a crop box needs a finite centre and turn, and sides over zero; this one has "
                f"centre {tuple(centre)}, size {tuple(size)} and turn {tuple(degrees)}"
            )
        turn = Rotation.from_euler("xyz", list(degrees), degrees=True).as_matrix()
        return Box(*(torch.from_numpy(np.array(part, float)) for part in (centre, size, turn)))

    def contains(self, points: Tensor) -> Tensor:
        """Which of the points [N, 3] are inside, [N]."""
        local = (points - self.centre.to(points)) @ self.turn.to(points)
        return (local.abs() < self.size.to(local) / 2).all(dim=1)

    def flags(self) -> list[str]:
        """The arguments that give `aa-gaussians export` this box."""
        turn = self.turn.double().numpy(force=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # in gimbal lock, any of the equal answers will do
            # A box is its own mirror image.
            degrees = Rotation.from_matrix(turn * np.sign(np.linalg.det(turn))).as_euler(
                "xyz", degrees=True
            )
        parts = {"centre": self.centre.tolist(), "size": self.size.tolist(), "turn": degrees}
        return [
            word
            for name, values in parts.items()
            # argparse takes a negative number with an exponent for a flag.
            for word in (
                f"--crop-{name}",
                *(np.format_float_positional(value, 6, trim="-") for value in values),
            )
        ]
