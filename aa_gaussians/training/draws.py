"""Which view, level and background each training step gets."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

_FINEST_SHARE = 0.3
"""The papers give the finest level this share of steps, and spread the rest over all levels."""


class Draw(NamedTuple):
    view: int
    level: int
    background: tuple[float, float, float]  # for training on random backgrounds


class Draws:
    """An endless sequence that shows every view once before it repeats any.

    Each draw depends only on the seed and its index. So a resumed run needs no saved state, ranks
    share the sequence without talking, and images can be decoded ahead.
    """

    def __init__(self, view_count: int, levels: Iterable[int], seed: int) -> None:
        self._view_count, self._levels, self._seed = view_count, sorted(set(levels)), seed
        self._epoch = lru_cache(maxsize=32)(self._draw_epoch)

    def __getitem__(self, index: int) -> Draw:
        epoch, position = divmod(index, self._view_count)
        return self._epoch(epoch)[position]

    def _draw_epoch(self, epoch: int) -> list[Draw]:
        random, count = np.random.default_rng([self._seed, epoch]), self._view_count
        views = random.permutation(count).tolist()
        levels = random.choice(self._levels, count)
        levels[random.random(count) < _FINEST_SHARE] = self._levels[0]
        colours = [(red, green, blue) for red, green, blue in random.random((count, 3)).tolist()]
        return list(map(Draw, views, levels.tolist(), colours))
