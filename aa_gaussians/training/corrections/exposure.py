"""Each photo's exposure, white balance and vignetting, so that the scene need not absorb them."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from aa_gaussians.captures.capture import Capture
from aa_gaussians.captures.image_cache import Target
from aa_gaussians.training.distributed import Ranks

# A photo's row holds the logarithms of its red, green and blue gains; how much the logarithm of
# the brightness changes from the middle to a corner; and `meter` of the scene from there.
GAINS, VIGNETTING, METER = slice(0, 3), 3, slice(4, 7)

_SAMPLES = 2000  # pixels that a row is fitted to
_SIZES_KEPT = 256  # undistortion can give each photo a size of its own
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

    def gains(self, rgb: Tensor) -> Tensor:
        """Those of the rows and the columns, for `photometric_loss` to apply as it reads."""
        row = self._row
        if self.pace:
            grid = _grid(*rgb.shape[:2], rgb.device)
            drawn = rgb.take(grid.values)
            self.found = torch.cat([self.pace * self._change(drawn, grid), _meter(drawn, grid)])
            row = torch.cat([row[GAINS] + _GAIN_PACE * self.found[GAINS], row[VIGNETTING:]])
        return _gains(row, *rgb.shape[:2])

    def forward(self, rgb: Tensor) -> Tensor:
        self._by_pixel = _by_pixel(self.gains(rgb), len(rgb))
        return (rgb * self._by_pixel).clamp_(max=1)

    def backward(self, d_shown: Tensor) -> Tensor:
        return d_shown.mul_(self._by_pixel)

    def _change(self, drawn: Tensor, grid: _Grid) -> Tensor:
        """A Gauss-Newton step on the grid's pixels. The four terms are nearly independent."""
        row, photo = self._row, self._target.image.take(grid.values).float()
        shown = torch.addcmul(row[GAINS, None], row[VIGNETTING], grid.powers[1]).exp_().mul_(drawn)
        errors = photo / 255 - shown
        # A clipped pixel counts only if it is drawn too dark.
        weights = torch.maximum((_CLIPPED - photo).clamp_(0, 1), errors.sign()).mul_(shown)
        weights /= errors.abs().add_(_TYPICAL_ERROR)
        if self._target.mask is not None:
            weights *= self._target.mask.take(grid.values[0] // 3)
        pulls, stiffness = (weights * errors) @ grid.powers.T, (weights * shown) @ grid.powers.T
        pull = torch.cat([pulls[:, 0], pulls[:, 1].sum(0, keepdim=True)])
        stiff = torch.cat([stiffness[:, 0], stiffness[:, 2].sum(0, keepdim=True)])
        change = pull / (stiff + 1e-2 * shown.shape[1])
        change[GAINS].sub_(row[GAINS], alpha=_SHRINK)
        return change.nan_to_num_(0, 0, 0).clamp_(-_LONGEST_STEP, _LONGEST_STEP)


def exposed(rgb: Tensor, row: Tensor) -> Tensor:
    """The image [H, W, 3] as a camera with that row would record it."""
    return rgb * _by_pixel(_gains(row.to(rgb), *rgb.shape[:2]), len(rgb))


def meter(rgb: Tensor) -> Tensor:
    """[3]: logarithms of what cameras set their exposure by: the middle, median and highlights."""
    grid = _grid(*rgb.shape[:2], rgb.device)
    return _meter(rgb.take(grid.values), grid)


def _meter(drawn: Tensor, grid: _Grid) -> Tensor:
    grey, count = drawn.mean(dim=0).nan_to_num_(0.5).clamp_(0.01, 2), drawn.shape[1]
    ranked = (grey.kthvalue(rank + 1).values for rank in (count // 2, count * 19 // 20))
    return torch.stack([grey.square().dot(grid.middle).sqrt_(), *ranked]).log_()


class _Grid(NamedTuple):
    """S pixels, spread evenly over an image [H, W, 3]."""

    values: Tensor  # [3, S]: where their channels are in the flattened image
    powers: Tensor  # [3, S]: the powers 0, 1 and 2 of their squared offsets
    middle: Tensor  # [S]: weights that average the middle half of the width and the height


@lru_cache(maxsize=_SIZES_KEPT)
def _grid(height: int, width: int, device: torch.device) -> _Grid:
    stride = min(max(round(math.sqrt(height * width / _SAMPLES)), 1), height, width)
    rows, columns = (torch.arange(stride // 2, n, stride, device=device) for n in (height, width))
    down, across = _squared_offsets(height, width, device)
    offsets = (down[rows, None] + across[columns]).flatten()
    middle = offsets.new_zeros(len(rows), len(columns))
    middle[tuple(slice(n // 4, n - n // 4) for n in middle.shape)] = 1
    three = torch.arange(3, device=device)[:, None]
    pixels = (rows[:, None] * width + columns).flatten()
    return _Grid(3 * pixels + three, offsets**three, middle.flatten() / middle.sum())


def _gains(row: Tensor, height: int, width: int) -> Tensor:
    """[H + 3 W]: of the image's rows, and then of its columns' channels."""
    return (row[: VIGNETTING + 1] @ _exponents(height, width, row.device)).exp_()


def _by_pixel(gains: Tensor, height: int) -> Tensor:
    return gains[:height].outer(gains[height:]).view(height, -1, 3)


@lru_cache(maxsize=_SIZES_KEPT)
def _exponents(height: int, width: int, device: torch.device) -> Tensor:
    """[4, H + 3 W]: what the three gains and the vignetting add to each of `_gains`' logarithms."""
    down, across = _squared_offsets(height, width, device)
    channels = pad(torch.eye(3, device=device).repeat(1, width), (height, 0))
    return torch.vstack([channels, torch.cat([down, across.repeat_interleave(3)])])


def _squared_offsets(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Of the rows and columns from the middle, in half diagonals, less their means."""
    down, across = (
        ((torch.arange(n, device=device) + (1 - n) / 2) * 2 / math.hypot(height, width)).square()
        for n in (height, width)
    )
    return down - down.mean(), across - across.mean()
