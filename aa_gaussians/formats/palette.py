"""Few values that stand for many: SOG's codebooks of numbers, and its palette of SH vectors."""

from __future__ import annotations

import math

import numpy as np
from scipy.sparse import csr_array

from aa_gaussians.formats.common import CACHED_ROWS

_CODES = 208
"""Of the 256 that a codebook has. The rest would add 2% to a file, for errors that do not show."""
_BINS, _FINE_BINS = 1024, 1 << 16
_EVEN_SHARE = 0.25
"""Of a codebook, spread evenly over the whole range, which bounds the error of a rare value."""
_DENSITY_POWER = 1 / 12
"""A third would give the least error, but more even steps give bytes that compress better."""

_ROUNDS = 5
_SAMPLES_PER_ENTRY = 64


def codebook(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """256 rising numbers from the least value to the greatest, and a byte for each of [N, C].

    They lie closest together where the weight is, and skip the gaps that outliers leave.
    """
    low, high = float(values.min()), float(values.max())
    scale = _FINE_BINS / (high - low) if high > low else 0.0
    bins = ((values - low) * scale).clip(max=_FINE_BINS - 1).astype(np.uint16)
    mass = sum(np.bincount(column // (_FINE_BINS // _BINS), weights, _BINS) for column in bins.T)
    density = mass**_DENSITY_POWER
    share = (1 - _EVEN_SHARE) * density / density.sum() + _EVEN_SHARE / _BINS
    edges = np.linspace(low, high, _BINS + 1)
    book = np.interp(np.linspace(0, 1, _CODES), np.r_[0, share.cumsum()], edges)
    centres = low + (np.arange(_FINE_BINS) + 0.5) * (high - low) / _FINE_BINS
    codes = np.searchsorted((book[1:] + book[:-1]) / 2, centres).astype(np.uint8)[bins]
    return np.pad(book, (0, 256 - _CODES), "edge"), codes


class Vectors:
    """Some rows of a table [M, D] with a weight for each. The table is never copied whole."""

    def __init__(self, table: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> None:
        self._table, self._rows, self.weights = table, rows, weights

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, chosen: np.ndarray | slice) -> np.ndarray:
        return self._table[self._rows[chosen]]

    def part(self, chosen: np.ndarray) -> Vectors:
        return Vectors(self._table, self._rows[chosen], self.weights[chosen])


def palette(vectors: Vectors, size: int) -> tuple[np.ndarray, np.ndarray, float]:
    """At most `size` entries, the entry of each vector, and the weighted mean squared error.

    Plain k-means compares each vector with every entry, in every round. Here the vectors are
    first split into about sqrt(size) cells, and each cell gets a palette of its own.
    """
    if size >= len(vectors):
        return vectors[:], np.arange(len(vectors)), 0.0
    generator = np.random.default_rng(0)
    centres = _k_means(vectors, math.isqrt(size), generator)
    cells, errors = _nearest(vectors, centres)
    needs = np.bincount(cells, vectors.weights * np.sqrt(errors), len(centres))
    members = _groups(cells, len(centres))
    shares = _shares(needs, np.bincount(cells, minlength=len(centres)), size)
    labels = np.empty(len(vectors), np.int64)
    entries: list[np.ndarray] = []
    start = 0
    for rows, share in zip(members, shares, strict=True):
        if len(rows):
            cell = vectors.part(rows)
            entries.append(_k_means(cell, share, generator))
            found, errors[rows] = _nearest(cell, entries[-1])
            labels[rows] = start + found
            start += len(entries[-1])
    return np.concatenate(entries), labels, float(np.average(errors, weights=vectors.weights))


def _shares(needs: np.ndarray, counts: np.ndarray, size: int) -> np.ndarray:
    """Entries for each cell by its need: at least one, and no more than it has vectors."""
    needs, low, high = needs / max(needs.sum(), 1e-30), 0.0, 1e3 * size
    for _ in range(40):
        middle = (low + high) / 2
        fits = (middle * needs).astype(int).clip(1, counts).sum() <= size
        low, high = (middle, high) if fits else (low, middle)
    return (low * needs).astype(int).clip(1, counts)


def _groups(labels: np.ndarray, count: int) -> list[np.ndarray]:
    order = labels.astype(np.uint16).argsort(kind="stable")
    return np.split(order, np.bincount(labels, minlength=count).cumsum()[:-1])


def _k_means(vectors: Vectors, size: int, generator: np.random.Generator) -> np.ndarray:
    if size >= len(vectors):
        return vectors[:]
    chosen = generator.choice(len(vectors), min(len(vectors), _SAMPLES_PER_ENTRY * size), False)
    points, weights = vectors[chosen], vectors.weights[chosen]
    # A draw by weight, without replacement.
    centres = points[
        np.argpartition(generator.exponential(size=len(points)) / weights, size)[:size]
    ]
    for _ in range(_ROUNDS):
        labels, errors = _nearest(points, centres)
        members = csr_array((weights, (labels, np.arange(len(points)))), (size, len(points)))
        totals = np.bincount(labels, weights, size).astype(np.float32)
        centres = members @ points / np.maximum(totals, 1e-30)[:, None]
        if len(unused := np.flatnonzero(totals == 0)):  # as when vectors repeat
            centres[unused] = points[np.argpartition(-weights * errors, len(unused))[: len(unused)]]
    return centres


def _nearest(points: Vectors | np.ndarray, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nearest centre to each point, and its squared distance."""
    labels, errors = np.empty(len(points), np.int64), np.empty(len(points), np.float32)
    # With a 1 after each point, one product gives its squared distances, less its squared length.
    factors = np.vstack([-2 * centres.T, np.einsum("kd,kd->k", centres, centres)])
    step = CACHED_ROWS // 4
    padded = np.ones((step, len(factors)), np.float32)
    for start in range(0, len(points), step):
        part = slice(start, start + step)
        block = points[part]
        padded[: len(block), :-1] = block
        labels[part] = (padded[: len(block)] @ factors).argmin(axis=1)
        offsets = block - centres[labels[part]]
        errors[part] = np.einsum("nd,nd->n", offsets, offsets)
    return labels, errors
