"""Adaptive density control (Kerbl et al. 2023): divide where the screen gradient is large."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from aa_gaussians.training.parameters import Parameters
from aa_gaussians.training.schedule import Event, Moment, Plan
from aa_gaussians.training.strategies import pruning
from aa_gaussians.training.strategies.base import MIN_OPACITY, Strategy

_RESET_OPACITY = 0.01
_RESET_EVERY, _RESET_ON_WHITE = 3_000, 500  # steps of a full run
_LARGEST_CLONE = 0.01  # of the scene's extent; larger Gaussians split
_LARGEST_KEPT = 0.1
_WIDEST_KEPT = 0.3  # ours: of that or, as the sky is far, of its distance from the cameras
_LAST_SWEEP = 27_000  # a step of a full run
_SPLIT_SHRINK = 1.6
_POPULARITY = 0.5
_FULL_CAP_AT = 0.8  # of the way through densification
# Two halves, moved this many standard deviations along the long axis, look much like their parent.
_HALF_OFFSET, _HALF_LENGTH, _HALF_WIDTH, _HALF_OPACITY = 0.8, 0.6, 0.9, 0.85


class Adaptive(Strategy):
    """Divides the Gaussians that the images pull on hardest, and drops faint and huge ones."""

    def schedule(self, plan: Plan) -> list[Event]:
        events = super().schedule(plan)
        if plan.recipe.reset_opacity:
            every, end = plan.at(_RESET_EVERY), plan.rounds.stop
            early = [plan.at(_RESET_ON_WHITE)] if plan.white_background else []
            resets = {step for step in [*early, *range(every, end, every)] if step < end}
            events.append(Event(reset_opacity, resets))
        events += pruning.schedule(plan)
        if plan.protocol.recipe == "ours":
            events.append(Event(_drop_faint, {plan.at(_LAST_SWEEP)}))
        return events

    def densify(self, parameters: Parameters, moment: Moment) -> Parameters:
        plan, recipe = moment.plan, moment.plan.recipe
        size = parameters.values["scales"].amax(dim=1).exp()
        keep = parameters.values["opacities"].sigmoid() >= MIN_OPACITY
        plain, absolute, views = parameters.statistics.unbind(1)
        score = (absolute if recipe.use_absgrad else plain) / views.clamp_min(1)
        divide = keep & (score >= recipe.densify_grad_thresh)
        if moment.step > plan.at(_RESET_EVERY):
            keep &= torch.where(divide, size / _SPLIT_SHRINK, size) <= _largest(parameters, plan)
            divide &= keep
        if not keep.any():  # nothing could ever grow back
            return parameters
        room = max(_cap_so_far(moment) - int(keep.sum()), 0)
        if divide.sum() > room:
            if plan.protocol.recipe == "ours":  # what more photos see is worth more
                score = score * views**_POPULARITY
            divide[(score * divide).argsort(descending=True, stable=True)[room:]] = False

        result, rows, parents = parameters.repeated(keep.long() + divide)
        result.statistics.zero_()
        if recipe.split_long_axis:
            _halve(result, rows)
        else:
            large = size[parents] > _LARGEST_CLONE * plan.extent
            result.restart_moments(rows[1::2])
            _scatter(result, rows[large], moment.generator)
        return result


def _largest(parameters: Parameters, plan: Plan) -> Tensor | float:
    if plan.protocol.recipe == "papers":
        return _LARGEST_KEPT * plan.extent
    return _WIDEST_KEPT * (plan.focal / parameters.rates[0]).clamp_min(plan.extent)


def _drop_faint(parameters: Parameters, moment: Moment) -> Parameters:
    rows = (parameters.values["opacities"].sigmoid() >= MIN_OPACITY).nonzero()[:, 0]
    return parameters.take(rows) if len(rows) else parameters


def _cap_so_far(moment: Moment) -> int:
    """Room is let out gradually, so that fine detail, which asks for it last, gets some."""
    plan = moment.plan
    if plan.protocol.recipe == "papers":
        return plan.cap
    return int(plan.cap * min(math.sqrt(moment.step / plan.rounds.stop / _FULL_CAP_AT), 1))


def _scatter(parameters: Parameters, rows: Tensor, generator: torch.Generator) -> None:
    parameters.move(rows, torch.randn(len(rows), 3, generator=generator).to(rows.device))
    parameters.values["scales"][rows] -= math.log(_SPLIT_SHRINK)


def _halve(parameters: Parameters, rows: Tensor) -> None:
    scales, opacities = parameters.values["scales"], parameters.values["opacities"]
    longest = torch.eye(3, device=rows.device)[scales[rows].argmax(dim=1)]
    side = 1 - 2 * (torch.arange(len(rows), device=rows.device) % 2)
    parameters.move(rows, _HALF_OFFSET * side[:, None] * longest)
    scales[rows] += torch.where(longest > 0, math.log(_HALF_LENGTH), math.log(_HALF_WIDTH))
    opacities[rows] = (_HALF_OPACITY * opacities[rows].sigmoid()).logit()


def reset_opacity(parameters: Parameters, moment: Moment) -> Parameters:
    """Caps the opacity after the 3D filter, so that only what is needed grows back."""
    method = moment.plan.method
    scene = parameters.scene(method)
    filtered = scene.baked().opacities if method.smooths else scene.opacities
    capped = (scene.opacities * _RESET_OPACITY / filtered).logit(eps=1e-6)
    logits = parameters.values["opacities"]
    logits.copy_(torch.where(filtered > _RESET_OPACITY, capped, logits))
    parameters.moments["opacities"].zero_()
    return parameters
