"""Clears the air before each camera.

A Gaussian that hangs just before a lens is seen by that photo alone, so it can make up for whatever
else is wrong with it. From any other place it is fog.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from scipy.spatial import KDTree
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.native.sampling_rates import camera_table, sampling_rates
from aa_gaussians.training.parameters import Parameters
from aa_gaussians.training.schedule import Moment

_FEWEST_SEEN = 30
_NEAREST_SHARE = 0.005  # of the landmarks in view, which may be strays
_CLEAR = 0.45  # of the way to the nearest surface
_IN_VIEW = 0.65  # of the image's size from its middle, as the sampling rates have it
_WITNESSES, _BESIDE = 3, 0.15
"""With that many landmarks within that share of its depth, it is part of a small, near thing."""
_GONE = -20.0  # an opacity's logit that nothing comes back from


class ClearAir:
    """An event that puts out what is much nearer to a camera than the `landmarks` in its view."""

    def __init__(self, cameras: Sequence[Camera], landmarks: Tensor) -> None:
        self._table, self._landmarks = camera_table(cameras), KDTree(landmarks)
        columns = landmarks.T.contiguous()
        for row in self._table:
            matrix = row[:12].view(3, 4)
            x, y, z = torch.addmm(matrix[:, 3:], matrix[:, :3], columns)
            depths = z[torch.maximum((x - z / 2).abs(), (y - z / 2).abs()) < _IN_VIEW * z]
            rank = int(_NEAREST_SHARE * len(depths)) + _WITNESSES
            nearest = depths.kthvalue(rank).values if len(depths) >= _FEWEST_SEEN else 1e-12
            # With this in place of the focal length, a sampling rate over 1 means too near.
            row[12] = _CLEAR * nearest

    def __call__(self, parameters: Parameters, moment: Moment) -> Parameters:
        means = parameters.values["means"]
        rates = sampling_rates(means, self._table, 1e-9, filter_unseen=False)[0]
        rows = ((rates > 1) & rates.isfinite()).nonzero()[:, 0]
        gaps = self._landmarks.query(means[rows].numpy(force=True), [_WITNESSES])[0][:, 0]
        depths = moment.plan.focal / parameters.rates[0, rows].numpy(force=True)
        alone = torch.from_numpy(gaps > _BESIDE * depths).to(rows.device)
        parameters.values["opacities"][rows[alone]] = _GONE
        return parameters
