"""The Gaussians under training, with all that the optimizer and densification keep for each."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from aa_gaussians.gaussians import Gaussians, finite_rows, rotations
from aa_gaussians.method import Method
from aa_gaussians.native.rasterizer import FIELDS

_MORTON_BITS = 10


@dataclass(frozen=True, eq=False)
class Parameters:
    """Its tensors change in place; a change in their shapes makes a new one."""

    values: dict[str, Tensor]  # FIELDS; scales are logarithms and opacities logits
    moments: dict[str, Tensor]  # int32 of the same shapes: Adam's two moments, 16 bits each
    statistics: Tensor  # [N, 3]: sums of the screen gradient, of its absolute form, and of views
    rates: Tensor  # [2, N]: the highest and the lowest sampling rate

    @staticmethod
    def of(scene: Gaussians) -> Parameters:
        values = {name: getattr(scene, name).detach() for name in FIELDS}
        values["scales"] = values["scales"].clamp_min(1e-12).log()
        values["opacities"] = values["opacities"].logit(eps=1e-6)
        values = {k: v.clone(memory_format=torch.contiguous_format) for k, v in values.items()}
        moments = {k: torch.zeros_like(v, dtype=torch.int32) for k, v in values.items()}
        means = values["means"]
        return Parameters(values, moments, torch.zeros_like(means), means.new_ones(2, len(means)))

    def __len__(self) -> int:
        return len(self.statistics)

    def scene(self, method: Method) -> Gaussians:
        means, quats, scales, opacities, sh = (self.values[name] for name in FIELDS)
        highest, lowest = self.rates
        return Gaussians(
            means, quats, scales.exp(), opacities.sigmoid(), sh, highest, lowest, method
        )

    def take(self, rows: Tensor) -> Parameters:
        """The Gaussians at these indices, which may repeat."""
        return Parameters(
            {name: tensor.index_select(0, rows) for name, tensor in self.values.items()},
            {name: tensor.index_select(0, rows) for name, tensor in self.moments.items()},
            self.statistics.index_select(0, rows),
            self.rates.index_select(1, rows),
        )

    def repeated(self, copies: Tensor) -> tuple[Parameters, Tensor, Tensor]:
        """Each Gaussian `copies` times, side by side, which keeps them in spatial order.

        Also gives the new rows that have siblings, and the old row of each of those.
        """
        sources = torch.repeat_interleave(copies)
        rows = (copies[sources] > 1).nonzero()[:, 0]
        return self.take(sources), rows, sources[rows]

    def move(self, rows: Tensor, deviations: Tensor) -> None:
        """Move those means by [len(rows), 3] standard deviations along their own axes."""
        offsets = deviations * self.values["scales"][rows].exp()
        axes = rotations(self.values["quats"][rows])
        self.values["means"][rows] += (axes * offsets[:, None]).sum(dim=2)
        self.restart_moments(rows)

    def squared_gradients(self, name: str) -> Tensor:
        """Adam's second moments of that field: the mean square of each value's recent gradients."""
        return (self.moments[name] << 16).view(torch.float32)

    def restart_moments(self, rows: Tensor) -> None:
        for moments in self.moments.values():
            moments.index_fill_(0, rows, 0)

    def with_sh_degree(self, degree: int) -> Parameters:
        """Terms are added only when their turn comes, so early steps do not pay for them."""
        extra = (0, 0, 0, (degree + 1) ** 2 - self.values["sh"].shape[1])
        return replace(
            self,
            values=self.values | {"sh": pad(self.values["sh"], extra)},
            moments=self.moments | {"sh": pad(self.moments["sh"], extra)},
        )

    def finite_rows(self) -> Tensor:
        return finite_rows([*self.values.values(), self.values["scales"].exp()])

    def in_morton_order(self) -> Parameters:
        """Neighbours in space become neighbours in memory, so that tiles share cache lines."""
        # Ranks along each axis, unlike coordinates, are not crowded together by far outliers.
        means = self.values["means"]
        sample = means[:: max(len(means) // 4096, 1)].T.sort(dim=1).values.contiguous()
        cells = (torch.searchsorted(sample, means.T.contiguous()) << _MORTON_BITS) // (
            sample.shape[1] + 1
        )
        cell = torch.arange(1 << _MORTON_BITS, device=means.device)
        spread = torch.stack([(cell >> b & 1) << 3 * b for b in range(_MORTON_BITS)]).sum(0)
        x, y, z = spread[cells]
        return self.take((x | y << 1 | z << 2).argsort(stable=True))
