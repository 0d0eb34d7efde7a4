"""Makes the stock `ns-export gaussian-splat` write our PLY.

Its writer has no hook for a header comment or another column, takes 35 s a million Gaussians, and
overwrites whatever is in its way. So `ExportGaussianSplat.write_ply` is replaced. That function is
given neither the model nor the options, only the columns that the command has gathered and
cropped. Those tell all that is needed: the positions say which of the model's Gaussians are
wanted, and the column names say how colour is to be written.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from aa_gaussians.studio.compat import HostChanged

_PARAMETERS = ["filename", "count", "map_to_tensors"]
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)


class Exportable(Protocol):
    @property
    def means(self) -> Tensor: ...

    def write_ply(self, path: Path, rows: Tensor, plain_colours: bool) -> None: ...


def take_over_ply_export(model: Exportable) -> None:
    """If `ns-export` is running, have `model` write its own Gaussians. Others are not affected."""
    for name in ("nerfstudio.scripts.exporter", "__main__"):
        command = getattr(sys.modules.get(name), "ExportGaussianSplat", None)
        if command is None:
            continue
        stock = getattr(command, "write_ply", None)
        stock = stock.stock if isinstance(stock, _Writer) else stock
        if stock is None or list(inspect.signature(stock).parameters) != _PARAMETERS:
            raise HostChanged(f"ExportGaussianSplat has write_ply({', '.join(_PARAMETERS)})")
        command.write_ply = _Writer(stock, model)


class _Writer:
    def __init__(self, stock: Callable[..., None], model: Exportable) -> None:
        self.stock, self._model = stock, weakref.ref(model)

    def __call__(self, filename: str, count: int, map_to_tensors: Mapping[str, Any]) -> None:
        model = self._model()
        rows = None if model is None else _rows_of(model.means, map_to_tensors)
        if model is not None and rows is not None:
            model.write_ply(Path(filename), rows, plain_colours="f_dc_0" not in map_to_tensors)
            return
        if model is not None:
            print(
                f"Warning: {filename} does not get the positions of the aa-gaussians model that "
                "was loaded last, so nerfstudio writes it, with no record of the method.",
                file=sys.stderr,
            )
        self.stock(filename, count, map_to_tensors)


def _rows_of(means: Tensor, columns: Mapping[str, Any]) -> Tensor | None:
    """Which of `means` the columns hold, or None if they hold any other position."""
    if not {"x", "y", "z"} <= columns.keys():
        return None
    own = _keys(means.numpy(force=True))
    given = np.unique(_keys(np.column_stack([columns[axis] for axis in "xyz"])))
    rows = np.isin(own, given)
    return torch.from_numpy(rows) if len(np.unique(own[rows])) == len(given) else None


def _keys(positions: np.ndarray) -> np.ndarray:
    """One number for each position, which sorts far quicker than three."""
    return np.ascontiguousarray(positions, np.float32).view(np.uint32) @ _MIXERS
