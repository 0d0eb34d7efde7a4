"""What training learns about each photo beside the scene: its pose, and its exposure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from nerfstudio.cameras.lie_groups import exp_map_SE3, exp_map_SO3xR3
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.studio.model import GaussianModelConfig
from aa_gaussians.training.distributed import Ranks
from aa_gaussians.training.exposure import roughness
from aa_gaussians.training.photos import Photo
from aa_gaussians.training.row_adam import RowAdam

_WARM_UP = 1 / 30
"""The share of a run over which the rates rise from zero, while the scene is still a haze."""
_FINAL_RATE = 0.03
_ROUGHNESS_WEIGHT = 10.0


def _rate(progress: float) -> float:
    return min(1.0, progress / _WARM_UP) * _FINAL_RATE**progress


class Poses:
    """A row is nerfstudio's adjustment: a shift, then a turn about the camera, in world axes."""

    def __init__(self, config: GaussianModelConfig, photos: Sequence[Photo], ranks: Ranks) -> None:
        self._config = config
        self.adam = RowAdam(torch.zeros(len(photos), 6), ranks)
        self._exp = exp_map_SE3 if config.camera_optimizer.mode == "SE3" else exp_map_SO3xR3
        centres = torch.linalg.inv(torch.stack([photo.viewmat for photo in photos]))[:, :3, 3]
        spread = float((centres - centres.mean(dim=0)).norm(dim=1).max())
        self._units = torch.tensor([spread] * 3 + [1.0] * 3)

    def apply(self, row: Tensor, camera: Camera) -> Camera:
        adjustment = self._exp(row[None])[0]
        rotation = camera.viewmat[:3, :3] @ adjustment[:, :3].T
        translation = -rotation @ (camera.position + adjustment[:, 3])
        top = torch.cat([rotation, translation[:, None]], dim=1)
        return replace(camera, viewmat=torch.cat([top, camera.viewmat[3:]]))

    def step(self, photo: int, row: Tensor, progress: float) -> None:
        penalties = self._config.camera_optimizer
        shift, turn = row[:3].norm(), row[3:].norm()
        (penalties.trans_l2_penalty * shift + penalties.rot_l2_penalty * turn).backward()
        self.adam.step(photo, row, self._config.pose_lr * _rate(progress) * self._units)


class Exposures:
    """A row is a bilateral grid."""

    def __init__(
        self, config: GaussianModelConfig, count: int, device: torch.device, ranks: Ranks
    ) -> None:
        self._config = config
        across, down, luminance = config.grid_shape
        self.adam = RowAdam(torch.zeros(count, 12, luminance, down, across, device=device), ranks)

    def step(self, view: int, row: Tensor, progress: float) -> None:
        (_ROUGHNESS_WEIGHT * roughness(row)).backward()
        self.adam.step(view, row, self._config.grid_lr * _rate(progress))
