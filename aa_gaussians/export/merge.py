"""Fewer Gaussians for nearly the same images: each one that goes is merged or dropped."""

from __future__ import annotations

from dataclasses import replace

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
    # A Gaussian that is worth far more than those that go is too dear even to merge.
    dearest = worth.removal.kthvalue(len(scene) - count).values / _LEAST_COST
    rows = ((worth.removal > 0) & (worth.removal <= dearest)).nonzero()[:, 0]
    cost, host = torch.full_like(worth.removal, torch.inf), torch.arange(len(scene))
    cost[rows], host[rows] = _best_hosts(scene, worth, rows)
    merges = cost < worth.removal
    cheapest = torch.full_like(cost, torch.inf).scatter_reduce(
        0, host[merges], cost[merges], "amin"
    )
    merges &= cheapest[host] == cost  # a host takes one guest

    for _ in range(2):  # the guest of a host that goes must be priced again
        stays = torch.zeros_like(merges)
        stays[cost.where(merges, worth.removal).topk(count, sorted=False).indices] = True
        merges &= stays[host]
    guests = (merges & ~stays).nonzero()[:, 0]
    kept, rows = scene[stays], (stays.cumsum(0) - 1)[host[guests]]
    if len(guests):
        for name, tensor in _merged(kept[rows], scene[guests]).items():
            getattr(kept, name)[rows] = tensor
    return kept


def _best_hosts(scene: Gaussians, worth: Worth, guests: Tensor) -> tuple[Tensor, Tensor]:
    """For each of those rows, the error of its best merge into a worthier neighbour, and which."""
    tree = KDTree(scene.means, balanced_tree=False, compact_nodes=False)
    unit = scene.scales.amax(dim=1).median()  # float32 cannot hold the sixth power of any length
    sizes, means = scene.scales / unit, scene.means / unit
    thickness = _THICKENING * sizes.median(dim=1).values.square()
    covariances = _covariances(replace(scene, scales=sizes)) + thickness[:, None, None] * torch.eye(
        3
    )
    shapes = covariances.flatten(1)[:, [0, 4, 8, 1, 2, 5]]
    log_volumes, colours = (sizes.square() + thickness[:, None]).log().sum(dim=1), scene.sh[:, 0]
    places = list(range(2, min(_NEIGHBOURS + 1, len(scene)) + 1))  # the first is itself
    costs, hosts = [], []
    for rows in guests.split(_ROWS_AT_ONCE):
        found = tree.query(scene.means[rows], places, workers=torch.get_num_threads())[1]
        own, near = rows[:, None], torch.from_numpy(found)  # [n, 1] and [n, neighbours]

        # Bhattacharyya's distance, which is 0 for Gaussians of one place and shape.
        spread, volume = _form((shapes[near] + shapes[own]) / 2, means[near] - means[own])
        apart = spread / 8 + (volume.log() - (log_volumes[near] + log_volumes[own]) / 2) / 2

        reshaping = worth.removal[own] * (_LEAST_COST + _SHAPE_COST * apart.square())
        # Two colours become one, which shows where the two did not overlap.
        exposure = 1 / (1 / worth.recolouring[near] + 1 / worth.recolouring[own])
        contrast = (colours[near] - colours[own]).square().mean(dim=-1)
        cost = reshaping + exposure * contrast * (1 - (-2 * apart).exp()).clamp_min(0)
        usable = (worth.removal[near] > worth.removal[own]) & cost.isfinite()
        best, place = cost.where(usable, torch.inf).min(dim=1)
        costs.append(best)
        hosts.append(near.gather(1, place[:, None])[:, 0])
    return torch.cat(costs), torch.cat(hosts)


def _form(shapes: Tensor, gaps: Tensor) -> tuple[Tensor, Tensor]:
    """g' S^-1 g and det S, for symmetric S as xx yy zz xy xz yz. LAPACK is far slower."""
    (xx, yy, zz, xy, xz, yz), (x, y, z) = shapes.unbind(-1), gaps.unbind(-1)
    first, second, third = yy * zz - yz * yz, xz * yz - xy * zz, xy * yz - xz * yy
    determinant = xx * first + xy * second + xz * third
    squares = x * x * first + y * y * (xx * zz - xz * xz) + z * z * (xx * yy - xy * xy)
    products = x * y * second + x * z * third + y * z * (xy * xz - xx * yz)
    return (squares + 2 * products) / determinant, determinant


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
