"""The exposure of a photo that was not trained on, predicted without looking at it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from aa_gaussians.captures.views import View
from aa_gaussians.training.corrections.exposure import GAINS, METER, exposed, meter

_NEIGHBOURS = 4
_WALK = 0.5  # a move of this many viewing distances counts as much as a turn of one radian
_RIDGE = 0.05


class ExposureGuess:
    """Predicts from the nearest training photos, and from how bright the scene is drawn.

    A video's exposure drifts and follows what is in view, while a fixed one does neither. How far
    each clue can be trusted is found by predicting each training photo from the others.
    """

    def __init__(self, state: dict[str, Any]) -> None:
        """`state` is from `Exposures.state_dict`."""
        self._distance, table = state["distance"], state["table"].cpu()
        self._places = self._place(state["viewmats"])
        self._mean = table.mean(dim=0)
        self._rows = rows = table - self._mean
        gaps = torch.cdist(self._places, self._places).fill_diagonal_(math.inf)
        clues = self._clues(gaps, rows[:, METER]).flatten(0, 1)
        normal = clues.T @ clues + _RIDGE * torch.eye(clues.shape[1])
        self._trust = torch.linalg.solve(normal, clues.T @ rows[:, GAINS].flatten())

    def __call__(self, view: View, rgb: Tensor) -> Tensor:
        """The rendered image, as that view's camera is likely to have recorded it."""
        gaps = (self._places - self._place(view.photo.viewmat[None])).norm(dim=1)
        row = self._mean.clone()
        if gaps.min() < 1e-5:  # a training photo
            return exposed(rgb, row + self._rows[gaps.argmin()])
        metered = meter(rgb).cpu() - row[METER]
        row[GAINS] += self._clues(gaps[None], metered[None])[0] @ self._trust
        return exposed(rgb, row)

    def _place(self, viewmats: Tensor) -> Tensor:
        behind = (viewmats[:, :3, :3] * viewmats[:, :3, 3:]).sum(dim=1)
        return torch.cat([behind / (_WALK * self._distance), viewmats[:, 2, :3]], dim=1)

    def _clues(self, gaps: Tensor, metered: Tensor) -> Tensor:
        """[N, 3, clues] for each channel's gain, given the gaps [N, photos] to training photos."""
        gaps, nearest = gaps.topk(min(_NEIGHBOURS, gaps.shape[1]), largest=False)
        weights = torch.nn.functional.normalize(gaps.clamp_min(1e-6) ** -2, p=1)
        around = (weights[..., None] * self._rows[nearest]).sum(dim=1)
        grey = around[:, GAINS].mean(dim=1, keepdim=True)
        shared = torch.cat([grey, around[:, METER], metered], dim=1)[:, None].expand(-1, 3, -1)
        return torch.cat([(around[:, GAINS] - grey)[..., None], shared], dim=2)
