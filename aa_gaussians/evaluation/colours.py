"""The colour fit behind the `cc_` scores."""

from __future__ import annotations

import torch
from torch import Tensor

_COLOUR_FITS = 5


def fit_colours(image: Tensor, truth: Tensor, mask: Tensor | None) -> Tensor:
    """`image` brought close to `truth` by repeated quadratic colour maps, clipped values aside.

    This is nerfstudio's color_correct, which fails on images with few colours, such as grey ones.
    """
    colours, wanted = image.reshape(-1, 3).double(), truth.reshape(-1, 3).double()
    usable = _unclipped(colours) & _unclipped(wanted)
    if mask is not None:
        usable &= mask.reshape(-1, 1)
    for _ in range(_COLOUR_FITS):
        pairs = [colours[:, c, None] * colours[:, c:] for c in range(3)]
        terms = torch.cat([*pairs, colours, torch.ones_like(colours[:, :1])], dim=1)
        ridge = 1e-9 * len(terms) * torch.eye(terms.shape[1]).to(terms)
        changes = []
        for rows, error in zip((usable & _unclipped(colours)).T, (wanted - colours).T, strict=True):
            known = terms[rows]
            changes.append(torch.linalg.solve(known.T @ known + ridge, known.T @ error[rows]))
        colours = (colours + terms @ torch.stack(changes, dim=1)).clamp(0, 1)
    return colours.float().view(image.shape)


def _unclipped(colours: Tensor) -> Tensor:
    return (colours - 0.5).abs() <= 0.5 - 0.5 / 255
