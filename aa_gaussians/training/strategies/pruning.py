"""Drops the Gaussians that add least to the images, for the time that they take to draw.

The loss's gradient has a nearly random sign at each pixel. So the mean square of a parameter's
gradient, which Adam keeps anyway, follows the squared change that the parameter makes to the
images, and nothing has to be drawn to measure it.
"""

from __future__ import annotations

from torch import Tensor

from aa_gaussians.gaussians import SH_C0
from aa_gaussians.training.parameters import Parameters
from aa_gaussians.training.schedule import Event, Moment, Plan
from aa_gaussians.training.sizing import FEW_CAMERAS

_FEWEST_KEPT = 120_000
"""What adds little to a few photos may show between them, so a small scene of those stays whole."""
_SETTLING, _LATEST = 1_500, 22_500  # steps of a full run
_CONTRAST = 0.15
"""On a plain wall any one Gaussian can go and nothing changes, but they cannot all go. So each
counts as if it differed by this much from what is behind it."""
_DOUBLE_COST = 7.0  # the product of its two longest deviations in pixels, at twice a speck's time


def schedule(plan: Plan) -> list[Event]:
    """Once, when every photo has been seen since the last division, if there is time to recover."""
    recipe, one_pass = plan.recipe, plan.cameras // plan.ranks
    step = plan.rounds.stop + max(plan.at(_SETTLING), one_pass)
    # Where every step updates every Gaussian, Adam forgets what only earlier photos showed.
    regularised = recipe.opacity_decay or recipe.scale_decay or recipe.use_scale_regularization
    forgets = (regularised or not recipe.sparse_adam) and one_pass * (1 - recipe.adam_beta2) > 1
    wanted = recipe.prune_share and step <= plan.at(_LATEST) and not forgets
    return [Event(_prune, {step})] if wanted else []


def _prune(parameters: Parameters, moment: Moment) -> Parameters:
    count, plan = len(parameters), moment.plan
    fewest = _FEWEST_KEPT if plan.cameras < FEW_CAMERAS else 1
    dropped = min(int(plan.recipe.prune_share * count), count - fewest)
    if dropped <= 0:
        return parameters
    order = (_worth(parameters) / _cost(parameters)).argsort(stable=True)
    return parameters.take(order[dropped:].sort().values)


def _worth(parameters: Parameters) -> Tensor:
    # The gradient of an opacity's logit is that of its logarithm times the transparency.
    transparency = (-parameters.values["opacities"]).sigmoid().clamp_min(0.01)
    removal = parameters.squared_gradients("opacities") / transparency.square()
    shown = parameters.squared_gradients("sh")[:, 0].sum(dim=1)
    return removal + (_CONTRAST / SH_C0) ** 2 * shown


def _cost(parameters: Parameters) -> Tensor:
    area = parameters.values["scales"].topk(2, dim=1).values.sum(dim=1).exp()
    return 1 + area * parameters.rates.prod(dim=0) / _DOUBLE_COST
