"""The time that a run has left. Later steps are slower: they have more pixels and Gaussians."""

from __future__ import annotations

from collections.abc import Callable

Work = Callable[[int], tuple[float, float]]
"""A step's pixels and Gaussians."""

_PIXELS_PER_GAUSSIAN = 0.5  # what a Gaussian costs, fitted to the step times of real captures
_OVERHEAD = 1e-3  # seconds of each step that go to Python, whatever its size
_SAMPLES = 50


def seconds_left(work: Work, done: int, total: int, step_seconds: float) -> float:
    """`step_seconds` is the time of a step now."""

    def cost(step: int) -> float:
        pixels, gaussians = work(step)
        return pixels + _PIXELS_PER_GAUSSIAN * gaussians

    left = total - done
    to_come = sum(cost(done + int(left * (i + 0.5) / _SAMPLES)) for i in range(_SAMPLES)) / _SAMPLES
    fixed = min(_OVERHEAD, step_seconds / 2)
    return left * (fixed + (step_seconds - fixed) * to_come / cost(done - 1))
