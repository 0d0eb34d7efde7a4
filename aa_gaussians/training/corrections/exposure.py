"""Each photo's exposure, white balance and vignetting, so that the scene need not absorb them."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from aa_gaussians.captures.capture import Capture
from aa_gaussians.captures.image_cache import Target
from aa_gaussians.training.distributed import Ranks

# A photo's row holds the logarithms of its red, green and blue gains; how much the logarithm of
# the brightness changes from the middle to a corner; and `meter` of the scene from there.
GAINS, VIGNETTING, METER = slice(0, 3), 3, slice(4, 7)

_SAMPLES = 2000  # pixels that a row is fitted to
_TYPICAL_ERROR = 0.03  # larger errors count for less: they are the scene's, not the exposure's
_CLIPPED = 250  # a byte from which on a photo no longer tells how bright the scene was
_WARM_UP = (0.01, 0.05)  # of the run. Until then, the scene is a haze that fits no exposure.
_SHORTEST_RUN = 1500  # a shorter one needs as many steps to clear that haze
_GAIN_PACE, _LONGEST_STEP = 0.8, 0.3
_LENS_PACE, _OWN_PACE = 0.08, 0.1  # most vignetting is the lens's, so all photos learn from each
_SHRINK = 0.03  # towards the average photo, which decides what the scene could take up as well


class Exposures:
    """Fits a photo's row by least squares when it is drawn, so a few visits are enough."""

    def __init__(self, capture: Capture, steps: int, device: torch.device, ranks: Ranks) -> None:
        views, self._distance = capture.train_views, capture.viewing_distance
        self._viewmats = torch.stack([photo.viewmat for photo in capture.train])
        self._photos, self._steps, self._ranks = [view.photo_index for view in views], steps, ranks
        self.table = torch.zeros(len(capture.train), METER.stop, device=device)
        # The faces of a wide photo have their middles elsewhere than its lens.
        self._vignetted = len(views) == len(self.table)
        self._fit_every = max(round(math.sqrt(steps * ranks.count / len(views)) / 2), 1)

    def correction(self, view: int, target: Target, step: int) -> Exposing:
        """For that step. A view is fitted in some passes over the photos, and in more at first."""
        (start, end), progress = _WARM_UP, step / max(self._steps, _SHORTEST_RUN)
        passes = step * self._ranks.count // len(self._photos)
        due = progress > start and (progress < 4 * end or (passes + view) % self._fit_every == 0)
        pace = min((progress - start) / (end - start), 1.0) if due else 0.0
        return Exposing(self.table[self._photos[view]], target, pace)

    def keep(self, view: int, used: Exposing) -> None:
        """Take in what a step has fitted, on this rank and the others."""
        table = self.table
        photos = self._ranks.gather(torch.tensor(self._photos[view] if used.pace else -1)).tolist()
        if max(photos) < 0:
            return
        for photo, found in zip(photos, self._ranks.gather(used.found), strict=True):
            if photo >= 0:
                table[photo, GAINS] += _GAIN_PACE * found[GAINS]
                table[photo, METER] = found[METER]
            if photo >= 0 and self._vignetted:
                apart = table[photo, VIGNETTING] - table[:, VIGNETTING].mean()
                table[photo, VIGNETTING] += _OWN_PACE * (found[VIGNETTING] - apart)
                table[:, VIGNETTING] += _LENS_PACE * found[VIGNETTING]
        table[:, GAINS] -= table[:, GAINS].mean(dim=0)  # the scene has the average exposure

    def state_dict(self) -> dict[str, Any]:
        return {"table": self.table, "viewmats": self._viewmats, "distance": self._distance}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.table.copy_(state["table"])


class Exposing:
    """The correction of one step. At a `pace` over 0, it also finds how the row should change."""

    repeatable = True

    def __init__(self, row: Tensor, target: Target, pace: float) -> None:
        self._row, self._target, self.pace = row, target, pace
        self.found = row  # the change of the gains and of the vignetting, and the new meter

    def forward(self, rgb: Tensor) -> Tensor:
        row = self._row
        if self.pace:
            self.found = torch.cat([self.pace * self._change(rgb), meter(rgb)])
            row = torch.cat([row[GAINS] + _GAIN_PACE * self.found[GAINS], row[VIGNETTING:]])
        self._gains = _gains(row, *rgb.shape[:2])
        return (rgb * self._gains).clamp_(max=1)

    def backward(self, d_shown: Tensor) -> Tensor:
        # The gradient passes the clipping, so that what is too bright can still come back.
        return d_shown.mul_(self._gains)

    def _change(self, rgb: Tensor) -> Tensor:
        """A Gauss-Newton step on a grid of pixels. The four terms are nearly independent."""
        row, grid = self._row, _grid(rgb)
        down, across = _squared_offsets(*rgb.shape[:2], rgb.device)
        offsets = (down[grid[0], None] + across[grid[1]]).view(1, -1)
        photo, drawn = (
            image[grid].permute(2, 0, 1).reshape(3, -1) for image in (self._target.image, rgb)
        )
        shown = drawn * (row[GAINS, None] + row[VIGNETTING] * offsets).exp()
        errors = photo / 255 - shown
        weights = shown * ((photo < _CLIPPED) | (errors > 0)) / (errors.abs() + _TYPICAL_ERROR)
        if self._target.mask is not None:
            weights *= self._target.mask[grid].reshape(1, -1)
        pulls, stiffness = weights * errors, weights * shown
        pull = torch.cat([pulls.sum(1), (pulls * offsets).sum()[None]])
        stiff = torch.cat([stiffness.sum(1), (stiffness * offsets.square()).sum()[None]])
        change = pull / (stiff + 1e-2 * shown.shape[1])
        change[GAINS] -= _SHRINK * row[GAINS]
        return change.nan_to_num(0, 0, 0).clamp(-_LONGEST_STEP, _LONGEST_STEP)


def exposed(rgb: Tensor, row: Tensor) -> Tensor:
    """The image [H, W, 3] as a camera with that row would record it."""
    return rgb * _gains(row.to(rgb), *rgb.shape[:2])


def meter(rgb: Tensor) -> Tensor:
    """[3]: logarithms of what cameras set their exposure by: the middle, median and highlights."""
    grey = rgb[_grid(rgb)].mean(dim=2).nan_to_num(0.5).clamp(0.01, 2)
    (height, width), ranked = grey.shape, grey.flatten().sort().values
    middle = grey[height // 4 : height - height // 4, width // 4 : width - width // 4]
    levels = middle.square().mean().sqrt(), ranked[len(ranked) // 2], ranked[len(ranked) * 19 // 20]
    return torch.stack(levels).log()


def _grid(image: Tensor) -> tuple[slice, slice]:
    height, width = image.shape[:2]
    stride = min(max(round(math.sqrt(height * width / _SAMPLES)), 1), height, width)
    return slice(stride // 2, None, stride), slice(stride // 2, None, stride)


def _gains(row: Tensor, height: int, width: int) -> Tensor:
    down, across = _squared_offsets(height, width, row.device)
    line = torch.addcmul(row[GAINS], row[VIGNETTING], across[:, None]).exp()
    return (row[VIGNETTING] * down).exp().outer(line.view(-1)).view(height, width, 3)


@lru_cache(maxsize=16)
def _squared_offsets(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Of the rows and columns from the middle, in half diagonals, less their means."""
    down, across = (
        ((torch.arange(n, device=device) + (1 - n) / 2) * 2 / math.hypot(height, width)).square()
        for n in (height, width)
    )
    return down - down.mean(), across - across.mean()
