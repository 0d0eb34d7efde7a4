"""What training learns about each photo beside the scene: its pose, and its exposure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from nerfstudio.cameras.lie_groups import exp_map_SE3, exp_map_SO3xR3
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.studio.model import GaussianModelConfig
from aa_gaussians.training.corrections.exposure import apply_grid, roughness
from aa_gaussians.training.corrections.rig import Rig
from aa_gaussians.training.corrections.row_adam import RowAdam
from aa_gaussians.training.distributed import Ranks

_WARM_UP = 1 / 30
"""The share of a run over which the rates rise from zero, while the scene is still a haze."""
_FINAL_RATE = 0.03
_USUAL_VISITS, _FEWEST_VISITS = 300, 10
"""A photo's row moves only when it is drawn, so with fewer visits it takes longer steps."""
_ROUGHNESS_WEIGHT = 10.0
_CELL_RATE = 0.1


def rate_factor(progress: float, visits: float) -> float:
    """What multiplies the learning rates, in a run that draws each view `visits` times."""
    hurry = math.sqrt(_USUAL_VISITS / min(max(visits, _FEWEST_VISITS), _USUAL_VISITS))
    return hurry * min(1.0, progress / _WARM_UP) * _FINAL_RATE**progress


class Poses:
    """A row is nerfstudio's adjustment: a shift, then a turn about the camera, in world axes."""

    def __init__(
        self,
        config: GaussianModelConfig,
        cameras: Sequence[Camera],
        photos: Sequence[int],
        points: Tensor,
        ranks: Ranks,
    ) -> None:
        self._config, self._rig = config, Rig(cameras, photos, points)
        self.adam = RowAdam(torch.zeros(max(photos) + 1, 6), ranks, self._rig.pixel_steps)
        self._exp = exp_map_SE3 if config.camera_optimizer.mode == "SE3" else exp_map_SO3xR3

    def apply(self, row: Tensor, camera: Camera) -> Camera:
        adjustment = self._exp(row[None])[0]
        rotation = camera.viewmat[:3, :3] @ adjustment[:, :3].T
        translation = -rotation @ (camera.position + adjustment[:, 3])
        top = torch.cat([rotation, translation[:, None]], dim=1)
        return replace(camera, viewmat=torch.cat([top, camera.viewmat[3:]]))

    def step(self, photo: int, row: Tensor, factor: float) -> None:
        penalties = self._config.camera_optimizer
        shift, turn = row[:3].norm(), row[3:].norm()
        (penalties.trans_l2_penalty * shift + penalties.rot_l2_penalty * turn).backward()
        self.adam.step(photo, row, self._config.pose_lr * factor)
        self.adam.table -= self._rig.drift(self.adam.table)


class Exposures:
    """A row is [12, 1 + cells]: a colour map for the whole view, then what each cell adds to it.

    Exposure and white balance are learned quickly and the cells slowly. Cells that move as fast
    make up for what the young scene lacks, and the scene never learns it.
    """

    def __init__(
        self, config: GaussianModelConfig, count: int, device: torch.device, ranks: Ranks
    ) -> None:
        self._shape = config.grid_shape[::-1]
        cells = math.prod(self._shape)
        self.adam = RowAdam(torch.zeros(count, 12, 1 + cells, device=device), ranks)
        self._rates = config.grid_lr * torch.tensor([1.0] + [_CELL_RATE] * cells, device=device)

    def apply(self, row: Tensor, rgb: Tensor) -> Tensor:
        return apply_grid((row[:, :1] + row[:, 1:]).view(12, *self._shape), rgb)

    def step(self, view: int, row: Tensor, factor: float) -> None:
        (_ROUGHNESS_WEIGHT * roughness(row[:, 1:].view(12, *self._shape))).backward()
        self.adam.step(view, row, self._rates * factor)
        # The scene keeps the photos' average colours.
        self.adam.table[..., 0] -= self.adam.table[..., 0].mean(dim=0)
