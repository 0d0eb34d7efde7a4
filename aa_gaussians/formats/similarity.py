"""Moving a scene between coordinate systems without changing how it looks."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from aa_gaussians.gaussians import Gaussians
from aa_gaussians.rendering.reference import sh_basis


@dataclass(frozen=True)
class Similarity:
    """x -> scale * turn @ x + shift, in float64. `turn` is orthogonal, and may mirror."""

    turn: Tensor  # [3, 3]
    shift: Tensor  # [3]
    scale: float = 1.0

    @staticmethod
    def identity() -> Similarity:
        return Similarity(torch.eye(3).double(), torch.zeros(3).double())

    @staticmethod
    def to_model(transform: Tensor, scale: float) -> Similarity:
        """From a dataset to its model, in which its point p lies at scale * transform @ [p, 1]."""
        transform = transform.double()
        return Similarity(transform[:, :3], scale * transform[:, 3], scale)

    def inverse(self) -> Similarity:
        turn = self.turn.inverse()  # a transpose would carry float32's rounding into a far shift
        return Similarity(turn, -turn @ self.shift / self.scale, 1 / self.scale)

    def points(self, points: Tensor) -> Tensor:
        """Where points [N, 3] go, in float64."""
        return self.scale * points.double() @ self.turn.T + self.shift

    def __call__(self, scene: Gaussians) -> Gaussians:
        """The CPU scene with its positions, rotations, sizes, SH, sampling rates and up moved."""
        if self.scale == 1 and not self.shift.any() and self.turn.equal(torch.eye(3).double()):
            return scene
        # A Gaussian is its own mirror image through its centre, so -turn does as well as turn.
        proper = self.turn * self.turn.det().sign()
        x, y, z, w = Rotation.from_matrix(proper.numpy()).as_quat().tolist()
        times = torch.tensor([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]])
        by_channel = torch.kron(
            _sh_rotation(self.turn, scene.sh_degree).T.contiguous(), torch.eye(3)
        )
        rates, lowest = scene.sampling_rates, scene.lowest_rates
        up = None if scene.up is None else self.turn @ self.turn.new_tensor(scene.up)
        return replace(
            scene,
            means=self.points(scene.means).float(),
            quats=scene.quats @ times.T,
            scales=scene.scales * self.scale,
            sh=(scene.sh.flatten(1) @ by_channel).reshape(scene.sh.shape),
            sampling_rates=None if rates is None else rates / self.scale,
            lowest_rates=None if lowest is None else lowest / self.scale,
            up=None if up is None else tuple(up.tolist()),
        )


def _sh_rotation(turn: Tensor, degree: int) -> Tensor:
    """The matrix [K, K] that gives a turned function's coefficients, solved from samples of it."""
    directions = torch.randn(64, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    directions /= directions.norm(dim=1, keepdim=True)
    turned, original = (
        sh_basis(d)[:, : (degree + 1) ** 2] for d in (directions @ turn.T, directions)
    )
    return torch.linalg.lstsq(turned, original).solution.float()
