"""A scene of 3D Gaussians."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from aa_gaussians.method import SMOOTHING_VARIANCE, Method, MethodName

SH_C0 = 0.28209479177387814
"""The constant SH basis function: colour = SH_C0 * sh[:, 0] + 0.5."""

Triple = tuple[float, float, float]

_ROW_SHAPES: dict[str, list[tuple[int, ...]]] = {
    "means": [(3,)],
    "quats": [(4,)],
    "scales": [(3,)],
    "opacities": [()],
    "sh": [(1, 3), (4, 3), (9, 3), (16, 3)],
    "sampling_rates": [()],
    "lowest_rates": [()],
}
_OPTIONAL = ("sampling_rates", "lowest_rates")
_MORTON_BITS = 10


@dataclass(eq=False)
class Gaussians:
    """Activated values, before any filter: float32 tensors on one device."""

    means: Tensor  # [N, 3]
    quats: Tensor  # [N, 4], wxyz, of any length
    scales: Tensor  # [N, 3], standard deviations
    opacities: Tensor  # [N]
    sh: Tensor  # [N, K, 3], K = (degree + 1)^2
    sampling_rates: Tensor | None = None  # [N], most pixels per unit length in a training view
    lowest_rates: Tensor | None = None  # [N], the fewest
    # What a file records beside the tensors. Each is None where it is not known.
    method: Method | None = None  # how the scene was trained
    up: Triple | None = None  # the unit vector that points up
    background: Triple | None = None  # the colour that it was trained on
    origin: Triple | None = None  # in float64: a Gaussian's place in its dataset is mean + origin
    method_guessed: bool = False  # the file has a 3D filter but does not say whose; see named()

    @staticmethod
    def load(path: str | Path) -> Gaussians:
        """Read a splat file into float32 CPU tensors."""
        from aa_gaussians.formats import load  # formats builds on this module

        return load(Path(path))

    def __len__(self) -> int:
        return len(self.means)

    def __getitem__(self, rows: Tensor | slice) -> Gaussians:
        return self.map(lambda tensor: tensor[rows])

    @property
    def sh_degree(self) -> int:
        return math.isqrt(self.sh.shape[1]) - 1

    def tensors(self) -> dict[str, Tensor]:
        """Every per-Gaussian tensor that is present, by field name."""
        return {name: value for name in _ROW_SHAPES if (value := getattr(self, name)) is not None}

    def map(self, function: Callable[[Tensor], Tensor]) -> Gaussians:
        """The scene with `function` applied to each per-Gaussian tensor."""
        mapped: dict[str, Any] = {name: function(it) for name, it in self.tensors().items()}
        return replace(self, **mapped)

    def to(self, device: str | torch.device) -> Gaussians:
        return self.map(lambda tensor: tensor.to(device))

    def named(self, method: MethodName | Method) -> Gaussians:
        """The scene as that method's. Its authors' files are then drawn as their code draws them.

        Those files hold the width of a 3D filter and no method, so they are read as mip's. For
        another method, the same width stands for another sampling rate, or is not used.
        """
        chosen, rates = Method.of(method), self.sampling_rates
        if self.method_guessed and rates is not None:
            if not isinstance(method, Method):
                chosen = replace(chosen, filter_3d=chosen.traits.published_filter_3d)
            rates = rates * math.sqrt(chosen.filter_variance / SMOOTHING_VARIANCE)
        return replace(self, method=chosen, sampling_rates=rates, method_guessed=False)

    def finite_rows(self) -> Tensor:
        """Which Gaussians have only finite values, [N]."""
        return finite_rows(self.tensors().values())

    def baked(self) -> Gaussians:
        """The scene with the 3D smoothing filter folded into its scales and opacities."""
        if self.sampling_rates is None:
            return self
        added = SMOOTHING_VARIANCE / self.sampling_rates[:, None].square()
        scales = (self.scales.square() + added).sqrt()
        opacities = self.opacities * (self.scales / scales).nan_to_num(1.0).prod(dim=1)
        return replace(
            self, scales=scales, opacities=opacities, sampling_rates=None, lowest_rates=None
        )

    def for_viewing(self, device: torch.device) -> Gaussians:
        """The scene on `device`, only to be drawn. On a GPU `sh` is float16: half the bytes."""
        return replace(self, sh=self.sh.half() if device.type == "cuda" else self.sh).to(device)

    def validate(self, viewing: bool = False) -> None:
        """Raise an error that names the first field of a wrong type, shape or device."""
        for name, shapes in _ROW_SHAPES.items():
            tensor = getattr(self, name)
            if tensor is None and name in _OPTIONAL:
                continue
            if not isinstance(tensor, Tensor):
                raise TypeError(f"scene.{name} must be a tensor, not {type(tensor).__name__}")
            halved = viewing and name == "sh" and tensor.dtype == torch.float16
            if tensor.dtype != torch.float32 and not halved:
                raise TypeError(f"scene.{name} must be float32, not {tensor.dtype}")
            if tensor.ndim == 0 or tensor.shape[1:] not in shapes:
                wanted = " or ".join(str(["N", *shape]).replace("'", "") for shape in shapes)
                raise ValueError(f"scene.{name} must be {wanted}, not {list(tensor.shape)}")
            if tensor.shape[0] != self.means.shape[0]:
                raise ValueError(f"scene.{name} has {len(tensor)} rows, scene.means {len(self)}")
            if tensor.device.type not in ("cpu", "cuda"):
                raise ValueError(f"scene.{name} is on {tensor.device}; use cpu or cuda")
            if tensor.device != self.means.device:
                raise ValueError(
                    f"scene.{name} is on {tensor.device}, scene.means on {self.means.device}"
                )


def finite_rows(tensors: Iterable[Tensor]) -> Tensor:
    """Which rows are finite in all the tensors, each [N, ...]. It never waits for a GPU."""
    finite = []
    for tensor in tensors:
        rows = tensor.detach().reshape(len(tensor), math.prod(tensor.shape[1:]))
        # The extremes of a row show any NaN or infinity, with no copy and no sum to overflow.
        finite.append(rows.amin(dim=1).isfinite() & rows.amax(dim=1).isfinite())
    return torch.stack(finite).all(dim=0)


def morton_order(means: Tensor) -> Tensor:
    """The order of points [N, 3] along a curve through space, on which neighbours stay close."""
    # Ranks along each axis, unlike coordinates, are not crowded together by far outliers.
    sample = means[:: max(len(means) // 4096, 1)].T.sort(dim=1).values.contiguous()
    ranks = torch.searchsorted(sample, means.T.contiguous())
    cell = torch.arange(1 << _MORTON_BITS, device=means.device)
    spread = torch.stack([(cell >> b & 1) << 3 * b for b in range(_MORTON_BITS)]).sum(0)
    x, y, z = spread[(ranks << _MORTON_BITS) // (sample.shape[1] + 1)]
    return (x | y << 1 | z << 2).argsort(stable=True)


def rotations(quats: Tensor) -> Tensor:
    """[N, 3, 3] from wxyz quaternions of any length."""
    w, x, y, z = torch.nn.functional.normalize(quats, dim=-1).unbind(-1)
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
    ]
    return torch.stack([torch.stack(row, dim=-1) for row in rows], dim=-2)
