"""Refinement of each training photo's pose."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from aa_gaussians.camera import Camera
from aa_gaussians.training.corrections.rig import Rig, cross_matrices
from aa_gaussians.training.corrections.row_adam import RowAdam
from aa_gaussians.training.distributed import Ranks


@dataclass(frozen=True)
class PoseRefinement:
    """The settings of nerfstudio's camera optimizer."""

    mode: Literal["SO3xR3", "SE3"] = "SO3xR3"
    shift_penalty: float = 1e-2
    turn_penalty: float = 1e-3


class Poses:
    """A row is nerfstudio's adjustment: a shift, then a turn about the camera, in world axes."""

    def __init__(
        self,
        refinement: PoseRefinement,
        rate: float,
        cameras: Sequence[Camera],
        photos: Sequence[int],
        points: Tensor,
        ranks: Ranks,
    ) -> None:
        self._refinement, self._rate, self._rig = refinement, rate, Rig(cameras, photos, points)
        self.adam = RowAdam(torch.zeros(max(photos) + 1, 6), ranks, self._rig.pixel_steps)

    def apply(self, row: Tensor, camera: Camera) -> Camera:
        twist = pad(torch.cat([cross_matrices(row[3:]), row[:3, None]], dim=1), (0, 0, 0, 1))
        motion = torch.linalg.matrix_exp(twist)
        shift = motion[:3, 3] if self._refinement.mode == "SE3" else row[:3]
        rotation = camera.viewmat[:3, :3] @ motion[:3, :3].T
        top = torch.cat([rotation, (-rotation @ (camera.position + shift))[:, None]], dim=1)
        return replace(camera, viewmat=torch.cat([top, camera.viewmat[3:]]))

    def step(self, photo: int, row: Tensor, factor: float) -> None:
        shift, turn = row[:3].norm(), row[3:].norm()
        (self._refinement.shift_penalty * shift + self._refinement.turn_penalty * turn).backward()
        self.adam.step(photo, row, self._rate * factor)
        self.adam.table -= self._rig.drift(self.adam.table)
