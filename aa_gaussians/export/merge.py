"""Fewer Gaussians for nearly the same images: each one that goes is merged or dropped."""

from __future__ import annotations

import torch
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from torch import Tensor

from aa_gaussians.export.worth import Worth
from aa_gaussians.gaussians import Gaussians, rotations

_NEIGHBOURS = 4
_ROWS_AT_ONCE = 1 << 16
_LEAST_COST = 0.05
"""Even a merge with a twin costs this share of a removal."""
_SHAPE_COST = 1.5
_THICKENING = 0.1
"""Flat Gaussians are compared as if they had this share of their width's variance as thickness."""
_MOST_OPAQUE = 0.99


def thinned(scene: Gaussians, worth: Worth, count: int) -> Gaussians:
    """The CPU scene less the Gaussians that are cheapest to lose, so that `count` are left.

    A Gaussian is the guest of a like neighbour, its host, if merging the two costs less than
    dropping it would.
    """
    if count >= len(scene):
        return scene
    cost, host = _best_hosts(scene, worth)
    merges = cost < worth.removal
    cheapest = torch.full_like(cost, torch.inf).scatter_reduce(
        0, host[merges], cost[merges], "amin"
    )
    merges &= cheapest[host] == cost  # a host takes one guest

    for _ in range(2):  # the guest of a host that goes must be priced again
        stays = torch.zeros_like(merges)
        stays[cost.where(merges, worth.removal).topk(count).indices] = True
        merges &= stays[host]
    guests = (merges & ~stays).nonzero()[:, 0]
    kept, rows = scene[stays], (stays.cumsum(0) - 1)[host[guests]]
    if len(guests):
        for name, tensor in _merged(kept[rows], scene[guests]).items():
            getattr(kept, name)[rows] = tensor
    return kept


def _best_hosts(scene: Gaussians, worth: Worth) -> tuple[Tensor, Tensor]:
    """For each Gaussian, the error of its best merge into a worthier neighbour, and with which."""
    tree = KDTree(scene.means)
    thickness = _THICKENING * scene.scales.median(dim=1).values.square()
    shapes = _covariances(scene) + thickness[:, None, None] * torch.eye(3)
    log_volumes, colours = shapes.logdet(), scene.sh[:, 0]
    places = list(range(2, min(_NEIGHBOURS + 1, len(scene)) + 1))  # the first is itself
    costs, hosts = [], []
    for rows in torch.arange(len(scene)).split(_ROWS_AT_ONCE):
        found = tree.query(scene.means[rows], places, workers=torch.get_num_threads())[1]
        own, near = rows[:, None], torch.from_numpy(found)  # [n, 1] and [n, neighbours]

        # Bhattacharyya's distance, which is 0 for Gaussians of one place and shape.
        gap, mean_shape = scene.means[near] - scene.means[own], (shapes[near] + shapes[own]) / 2
        apart = (gap * torch.linalg.solve_ex(mean_shape, gap[..., None])[0][..., 0]).sum(-1) / 8
        apart += (mean_shape.logdet() - (log_volumes[near] + log_volumes[own]) / 2) / 2

        reshaping = worth.removal[own] * (_LEAST_COST + _SHAPE_COST * apart.square())
        # Two colours become one, which shows where the two did not overlap.
        exposure = 1 / (1 / worth.recolouring[near] + 1 / worth.recolouring[own])
        contrast = (colours[near] - colours[own]).square().mean(dim=-1)
        cost = reshaping + exposure * contrast * (1 - (-2 * apart).exp())
        usable = (worth.removal[near] > worth.removal[own]) & cost.isfinite()
        best, place = cost.where(usable, torch.inf).min(dim=1)
        costs.append(best)
        hosts.append(near.gather(1, place[:, None])[:, 0])
    return torch.cat(costs), torch.cat(hosts)


def _merged(host: Gaussians, guest: Gaussians) -> dict[str, Tensor]:
    """Gaussians with each pair's mean, covariance and colour, which cover as much as both."""
    own, added = (scene.opacities * _areas(scene.scales) for scene in (host, guest))
    share, gap = (added / (own + added)).nan_to_num(0), guest.means - host.means
    block = share[:, None, None]
    covariances = _covariances(host).lerp(_covariances(guest), block)
    covariances += block * (1 - block) * gap[:, :, None] * gap[:, None]
    variances, axes = torch.linalg.eigh(covariances.double())
    xyzw = Rotation.from_matrix((axes * axes.det()[:, None, None]).numpy()).as_quat()
    scales = variances.clamp_min(0).sqrt().float()
    scales = scales.maximum(host.scales.minimum(guest.scales).amin(dim=1, keepdim=True))
    return {
        "means": host.means + share[:, None] * gap,
        "quats": torch.from_numpy(xyzw).float().roll(1, dims=1),
        "scales": scales,
        "opacities": ((own + added) / _areas(scales)).nan_to_num(0).clamp_max(_MOST_OPAQUE),
        "sh": host.sh.lerp(guest.sh, block),
    }


def _covariances(scene: Gaussians) -> Tensor:
    axes = rotations(scene.quats) * scene.scales[:, None]
    return axes @ axes.mT


def _areas(scales: Tensor) -> Tensor:
    """In proportion to the area seen face on."""
    return scales.topk(2, dim=1).values.prod(dim=1)
