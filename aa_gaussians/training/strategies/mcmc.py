"""MCMC densification (Kheradmand et al. 2024). Its noise and regularisers are in the kernels."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from aa_gaussians.gaussians import Gaussians
from aa_gaussians.training.parameters import Parameters
from aa_gaussians.training.schedule import FULL_RUN, Moment
from aa_gaussians.training.strategies.base import MIN_OPACITY, Strategy

INITIAL_OPACITY, INITIAL_SHRINK = 0.5, 0.1
_GROWTH = 1.05
_MOST_SIBLINGS = 51  # the alternating series below is not accurate beyond this


class Mcmc(Strategy):
    """Moves transparent Gaussians onto opaque ones, and adds a few percent in each round."""

    # The paper's 5e5 times its learning rate. A short run's higher rate would scatter the scene.
    noise = 5e5 * 1.6e-4

    def start(self, seeds: Gaussians) -> Gaussians:
        opacities = torch.full_like(seeds.opacities, INITIAL_OPACITY)
        return replace(seeds, scales=seeds.scales * INITIAL_SHRINK, opacities=opacities)

    def densify(self, parameters: Parameters, moment: Moment) -> Parameters:
        # A short run has fewer rounds, and grows as much in all.
        plan = moment.plan
        rounds = 100 * plan.steps / (FULL_RUN * plan.rounds.step)
        count = math.ceil(len(parameters) * _GROWTH ** (1 / min(max(rounds, 0.25), 1)))
        return relocate(parameters, min(count, plan.cap), moment.generator)


def relocate(parameters: Parameters, count: int, generator: torch.Generator) -> Parameters:
    """`count` Gaussians: the live ones, and copies of them drawn in proportion to opacity."""
    opacities = parameters.values["opacities"].sigmoid()
    alive = opacities > MIN_OPACITY
    if not alive.any():
        return parameters
    # Integers add up alike in any order, so every rank draws the same.
    ends = (opacities * alive * 2**20).long().cumsum(0)
    draws = torch.randint(int(ends[-1]), (max(count - int(alive.sum()), 0),), generator=generator)
    chosen = torch.searchsorted(ends, draws.to(ends.device), right=True)
    copies = alive + chosen.bincount(minlength=len(parameters))

    result, rows, parents = parameters.repeated(copies)
    opacity, factor = shared_out(opacities[parents], copies[parents])
    result.values["opacities"][rows] = opacity.clamp(MIN_OPACITY, 1 - 1e-6).logit()
    result.values["scales"][rows] += factor.log()[:, None]
    result.restart_moments(rows)
    return result


def shared_out(opacity: Tensor, copies: Tensor) -> tuple[Tensor, Tensor]:
    """The opacity and scale factor with which the copies, blended, keep the peak and integral."""
    whole, n = opacity.double().clamp_max(1 - 1e-6), copies.clamp_max(_MOST_SIBLINGS)
    each = 1 - (1 - whole) ** (1 / n.double())
    integral, term = torch.zeros_like(each), -torch.ones_like(each)
    for k in range(1, int(n.max()) + 1 if len(n) else 1):
        term = -term * each * (n - k + 1) / k  # -C(n, k) (-each)^k
        integral += term / math.sqrt(k)
    return each.float(), (whole / integral).float()
