"""Which way is up in a scene, judging by how its cameras were held."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from aa_gaussians.camera import Camera

_PAIRED_CAMERAS, _VOTING_CAMERAS = 32, 500
_TILTED = 0.15
"""The sine of the roll past which a camera was not meant to be level."""
_SIDEWAYS_COST, _STEEP_COST = 0.03, 0.05
"""Between directions that fit alike, prefer upright photos, and cameras that look ahead."""
_LEAST_TURNING = 0.02
"""The variance of the cameras' headings, about 8 degrees, under which they all face one way."""


def up_direction(cameras: Sequence[Camera]) -> Tensor:
    """The unit vector that points up, [3] in float64.

    People tilt a camera up and down freely, so the mean of the cameras' own up is biased. But they
    keep the horizon level: up is at right angles to each camera's x axis, or to its y axis if the
    photo is stored on its side.
    """
    voters = cameras[:: max(1, len(cameras) // _VOTING_CAMERAS)]
    axes = torch.stack([camera.viewmat.detach()[:3, :3] for camera in voters]).cpu().double()
    right, down, forward = normalize(axes, dim=2).unbind(1)

    guess = _best_guess(right, down, forward)
    upright = (right @ guess).abs() <= (down @ guess).abs() + _SIDEWAYS_COST
    level = right.where(upright[:, None], down)
    level = level[(level @ guess).abs() < _TILTED]
    own_up = -down[upright].mean(dim=0) if upright.any() else guess
    if 2 * len(level) < len(voters):  # held any way round, so only the mean says anything
        return normalize(-down.mean(dim=0) + 1e-9 * guess, dim=0)

    variances, directions = torch.linalg.eigh(level.T @ level / len(level))
    up, across = directions[:, 0], directions[:, 2]
    # Cameras that face one way and roll have x axes that lie in a plane too, but not a level one.
    only_rolled = own_up.norm() > 0.7 and (up @ own_up).abs() < 0.1
    if only_rolled:
        return normalize(own_up, dim=0)
    if variances[1] < _LEAST_TURNING:
        return normalize(own_up - (own_up @ across) * across + 1e-9 * guess, dim=0)
    # Cameras that look straight down have no up of their own, so their backs decide.
    evidence = -down[upright].sum(dim=0) - 0.3 * forward.sum(dim=0)
    return up if up @ evidence >= 0 else -up


def _best_guess(right: Tensor, down: Tensor, forward: Tensor) -> Tensor:
    """Of the directions at right angles to two image axes, the one that most cameras agree with."""
    stride = max(1, len(right) // _PAIRED_CAMERAS)
    some = torch.cat([right[::stride], down[::stride]])
    first, second = torch.triu_indices(len(some), len(some), 1)
    guesses = torch.cat([-down[::stride], torch.linalg.cross(some[first], some[second])])
    guesses = normalize(guesses[guesses.norm(dim=1) > _TILTED], dim=1)
    roll = torch.minimum((guesses @ right.T).abs(), (guesses @ down.T).abs() + _SIDEWAYS_COST)
    costs = roll.clamp_max(_TILTED) + _STEEP_COST * (guesses @ forward.T).square()
    return guesses[costs.mean(dim=1).argmin()]
