"""The best scene that fits a number of Gaussians, or of bytes."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from aa_gaussians.export.merge import thinned
from aa_gaussians.export.original import Original
from aa_gaussians.export.refit import refit
from aa_gaussians.export.worth import Worth, measure_worth
from aa_gaussians.gaussians import Gaussians, morton_order

_KEPT_IN_A_ROUND = 0.7
_LAST_ROUND_SHARE = 0.7  # of the steps
_FRONT_LOADING = 0.6
"""The first Gaussians to go matter least, so the first rounds take the most."""
_MOST_PROBES, _FEWEST_PROBES = 400, 128

_AIM, _LEAST_USE = 0.97, 0.92  # of the bytes allowed
_MOST_ATTEMPTS = 5


class Shrinker:
    """Thins a scene in rounds, with a short fit after each.

    A Gaussian's worth is what its loss alone would cost. Two that stand in for each other both
    seem cheap, so only some go at a time, and the rest are measured again.
    """

    def __init__(
        self,
        original: Original,
        steps: int,
        level: int = 0,
        finishing: Callable[[Gaussians], Gaussians] = lambda scene: scene,
    ) -> None:
        self._original, self._steps, self._level = original, steps, level
        self._finishing = finishing

    def to_count(self, scene: Gaussians, count: int) -> Gaussians:
        return self._finish(*self._approach(*self._start(scene), count), count)

    def to_bytes(self, scene: Gaussians, limit: int, size: Callable[[Gaussians], int]) -> Gaussians:
        """A scene whose `size` is nearly `limit` and not over it. The given one's is over it."""
        start = self._start(scene)
        least = size(thinned(*start, 1))
        if least > limit:
            raise ValueError(
                f"--max-megabytes allows {limit:,} bytes, and one Gaussian takes {least:,}"
            )
        search = _Search(limit, least, len(scene), size(scene))
        near = self._approach(*start, search.next())
        # Fitting changes how well a scene compresses, so only a finished one's size is sure.
        search.tell(len(near[0]), size(near[0]), finished=False)
        best = None
        for attempt in range(1, 1 << 10):
            count = search.next()
            if count > len(near[0]):
                near = self._approach(*start, count)
            result = self._finish(*near, count)
            used = size(result)
            search.tell(count, used)
            if used <= limit and (best is None or used > best[0]):
                best = used, result
            spent = search.exhausted or attempt >= _MOST_ATTEMPTS
            if best is not None and (best[0] >= _LEAST_USE * limit or spent):
                return best[1]
            if search.exhausted:
                break
        return thinned(*start, 1)

    def _start(self, scene: Gaussians) -> tuple[Gaussians, Worth]:
        scene = scene[morton_order(scene.means)]  # the rasterizer skips whole runs that are unseen
        return scene, self._worth(scene, 0)

    def _approach(self, scene: Gaussians, worth: Worth, count: int) -> tuple[Gaussians, Worth]:
        """Every round but the last."""
        first, ratio = len(scene), count / len(scene)
        rounds = math.ceil(math.log(ratio) / math.log(_KEPT_IN_A_ROUND))
        for done in range(1, rounds):
            scene = thinned(scene, worth, round(first * ratio ** (done / rounds) ** _FRONT_LOADING))
            steps = round(self._steps * (1 - _LAST_ROUND_SHARE) / (rounds - 1))
            scene = refit(scene, self._original, steps, self._level, settle=False, seed=done)
            worth = self._worth(scene, done)
        return scene, worth

    def _finish(self, scene: Gaussians, worth: Worth, count: int) -> Gaussians:
        start = thinned(scene, worth, count)
        fitted = refit(start, self._original, round(self._steps * _LAST_ROUND_SHARE), self._level)
        better = max(start, fitted, key=lambda each: self._original.psnr(each, self._level))
        return self._finishing(better)

    def _worth(self, scene: Gaussians, seed: int) -> Worth:
        original = self._original
        count = max(min(len(original.cameras), _MOST_PROBES), min(_FEWEST_PROBES, self._steps // 8))
        views = original.views(count, seed + 2) + original.backdrop_views(count)
        views = [view.scaled(0.5**self._level) for view in views]
        behind = original.backgrounds(len(views), torch.Generator().manual_seed(seed))
        return measure_worth(scene.to(original.model.means.device), views, behind, seed)


class _Search:
    """Looks for the count whose file nearly fills the limit, from the sizes seen so far."""

    def __init__(self, limit: int, least: int, count: int, size: int) -> None:
        self._limit, self._least = limit, least
        self._fits, self._too_many, self._last = 0, count, (count, size)

    @property
    def exhausted(self) -> bool:
        return self._too_many - self._fits <= 1

    def tell(self, count: int, size: int, finished: bool = True) -> None:
        self._last = count, size
        if finished and size <= self._limit:
            self._fits = count
        elif finished:
            self._too_many = count

    def next(self) -> int:
        count, size = self._last
        share = (_AIM * self._limit - self._least) / max(size - self._least, 1)
        guess = max(1 + int((count - 1) * share), 1)
        known = not self._fits < guess < self._too_many
        return max((self._fits + self._too_many) // 2, 1) if known else guess
