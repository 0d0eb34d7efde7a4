"""Which pairs of photos are worth matching. All pairs would cost the square of their number."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
from scipy.cluster.vq import vq

Pair = tuple[int, int]  # indices of photos, the lower first

_WORDS, _SAMPLES, _ROUNDS = 64, 20_000, 8


def in_sequence(count: int, gaps: Iterable[int]) -> set[Pair]:
    return {(first, first + gap) for gap in gaps for first in range(count - gap)}


def most_alike(
    likeness: np.ndarray, photos: Iterable[int], each: int, known: set[Pair]
) -> set[Pair]:
    """For each of `photos`, pairs with the `each` most similar others that are not yet `known`."""
    pairs: set[Pair] = set()
    for photo in photos:
        ranked = np.argsort(-likeness[photo], kind="stable").tolist()
        possible = ((min(photo, other), max(photo, other)) for other in ranked if other != photo)
        pairs.update([pair for pair in possible if pair not in known][:each])
    return pairs


def likeness_of(descriptors: Callable[[int], np.ndarray], count: int) -> np.ndarray:
    """How alike each two photos look, [N, N], by VLAD (Jegou et al., 2010).

    Its vocabulary is learnt from these photos' own descriptors, so that nothing is downloaded.
    """
    random = np.random.default_rng(0)
    share = max(_WORDS, _SAMPLES // count)
    sample = np.concatenate([random.permutation(descriptors(n))[:share] for n in range(count)])
    if len(sample) < _WORDS:
        return np.zeros((count, count))
    sample = sample.astype(np.float32)
    words = random.permutation(sample)[:_WORDS]
    for _ in range(_ROUNDS):  # k-means
        residuals, members = _residuals(sample, words)
        words += residuals / np.maximum(members, 1)
    summaries = np.zeros((count, words.size), np.float32)
    for index in range(count):
        residuals = _residuals(descriptors(index).astype(np.float32), words)[0]
        summaries[index] = _unit(_unit(residuals).ravel())
    return summaries @ summaries.T


def _residuals(descriptors: np.ndarray, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each word, the summed offsets of the descriptors nearest to it, and how many they are."""
    nearest = vq(descriptors, words, check_finite=False)[0] if len(descriptors) else []
    belongs = np.eye(len(words), dtype=np.float32)[nearest].T
    members = belongs.sum(axis=1, keepdims=True)
    return belongs @ descriptors - members * words, members


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)
