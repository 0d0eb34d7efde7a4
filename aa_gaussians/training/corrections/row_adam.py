"""Adam for a table with one row per photo."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from aa_gaussians.training.distributed import Ranks

_BETAS = (0.8, 0.99)
"""Shorter memories than usual, because a row is updated only once per pass over the photos."""
_WARM_UP = 1 / 30
"""The share of a run over which the rates rise from zero, while the scene is still a haze."""
_FINAL_RATE = 0.03
_USUAL_VISITS, _FEWEST_VISITS = 300, 10
"""A photo's row moves only when it is drawn, so with fewer visits it takes longer steps."""


def rate_factor(progress: float, visits: float) -> float:
    """What multiplies the learning rates, in a run that draws each view `visits` times."""
    hurry = math.sqrt(_USUAL_VISITS / min(max(visits, _FEWEST_VISITS), _USUAL_VISITS))
    return hurry * min(1.0, progress / _WARM_UP) * _FINAL_RATE**progress


class RowAdam:
    """Touches only the row in use, so a step costs the same for any number of photos.

    With `bases` [rows, D, D], a row moves along the columns of its basis, not along its own axes.
    """

    def __init__(self, table: Tensor, ranks: Ranks, bases: Tensor | None = None) -> None:
        self.table, self._ranks, self._bases = table, ranks, bases
        self._moments = table.new_zeros(2, *table.shape)
        self._visits = torch.zeros(len(table), dtype=torch.int64)

    def row(self, index: int) -> Tensor:
        """A copy of a row to compute a gradient with."""
        return self.table[index].clone().requires_grad_()

    def step(self, index: int, used: Tensor, rate: float | Tensor) -> None:
        """Apply the gradient of a copy from `row`, and those of the other ranks' copies."""
        gradient = torch.zeros_like(used) if used.grad is None else used.grad
        if self._bases is not None:
            gradient = gradient @ self._bases[index]
        indices = self._ranks.gather(torch.tensor(index)).tolist()
        gradients = self._ranks.gather(gradient.nan_to_num(0, 0, 0))
        for row, each in zip(indices, gradients, strict=True):
            self._visits[row] += 1
            first, second = self._moments[:, row]
            first.lerp_(each, 1 - _BETAS[0])
            second.lerp_(each.square(), 1 - _BETAS[1])
            bias1, bias2 = (1 - beta ** int(self._visits[row]) for beta in _BETAS)
            change = rate / bias1 * first / ((second / bias2).sqrt() + 1e-15)
            self.table[row] -= change if self._bases is None else self._bases[row] @ change

    def state_dict(self) -> dict[str, Tensor]:
        return {"table": self.table, "moments": self._moments, "visits": self._visits}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])
