"""How finely the training cameras sample each Gaussian, in pixels per unit length."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from aa_gaussians.camera import NEAR, Camera
from aa_gaussians.native import backend
from aa_gaussians.native.backend import share


def camera_table(cameras: Sequence[Camera]) -> Tensor:
    """[C, 13]: each camera's projection to fractions of its image, then its focal length."""
    viewmats = torch.stack([camera.viewmat.detach() for camera in cameras]).double().cpu()
    K = torch.stack([camera.K for camera in cameras]).double().cpu()
    sizes = torch.tensor([(camera.width, camera.height, 1) for camera in cameras])
    projections = K @ viewmats[:, :3] / sizes[..., None]
    focals = torch.maximum(K[:, 0, 0], K[:, 1, 1])
    return torch.column_stack([projections.flatten(1), focals]).float()


def sampling_rates(
    means: Tensor, table: Tensor, near: float = NEAR, filter_unseen: bool = True
) -> Tensor:
    """[2, N]: the highest and the lowest rate among the cameras that see each mean.

    The lowest leaves out cameras that are dozens of times coarser than the best.
    A mean that none sees gets the smallest of the others'. It gets infinity, which means no filter,
    if there are no others or `filter_unseen` is off.
    """
    module = backend.module_for(means.device)
    rates = means.new_empty(2, len(means))
    module.sampling_rates(
        backend.context(module, means.device),
        len(means),
        share(means.contiguous()),
        len(table),
        share(table.to(means.device)),
        near,
        share(rates[0]),
        share(rates[1]),
    )
    if len(means) == 0:
        return rates
    seen = rates[0] > 0
    rates = rates.where(seen, torch.inf)
    return rates.where(seen, rates.amin(dim=1, keepdim=True)) if filter_unseen else rates
