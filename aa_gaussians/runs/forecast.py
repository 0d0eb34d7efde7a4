"""The time that a run has left. Later steps are slower: they have more pixels and Gaussians."""

from __future__ import annotations

import time
from collections.abc import Callable

from aa_gaussians.training.loop import TrainingLoop

Work = Callable[[int], tuple[float, float]]
"""A step's pixels and Gaussians."""

_PIXELS_PER_GAUSSIAN = 0.5  # what a Gaussian costs, fitted to the step times of real captures
_OVERHEAD = 1e-3  # seconds of each step that go to Python, whatever its size
_SAMPLES = 50


class Pace:
    """Times a loop's steps, without what happens between them."""

    def __init__(self, loop: TrainingLoop, views: int) -> None:
        self._loop, self._streams = loop, loop.images.capacity < views
        self._restart()

    def start_step(self) -> None:
        self._wall -= time.perf_counter()
        self._working -= time.thread_time()

    def end_step(self) -> None:
        self._wall += time.perf_counter()
        self._working += time.thread_time()

    def read(self) -> tuple[float, float]:
        """The seconds of a step since the last reading, and the seconds left in the run."""
        loop, done = self._loop, self._loop.fitter.steps_done
        wall, working = (each / (done - self._since) for each in (self._wall, self._working))
        # A wait for a photo does not grow with the scene, and ends once all are in memory.
        left = seconds_left(loop.work, done, loop.total_steps, working if self._decoding else wall)
        if self._streams:
            left = max(left, wall * (loop.total_steps - done))
        self._restart()
        return wall, left

    def _restart(self) -> None:
        self._wall = self._working = 0.0
        self._since, self._decoding = self._loop.fitter.steps_done, not self._loop.images.complete


def seconds_left(work: Work, done: int, total: int, step_seconds: float) -> float:
    """`step_seconds` is the time of a step now."""

    def cost(step: int) -> float:
        pixels, gaussians = work(step)
        return pixels + _PIXELS_PER_GAUSSIAN * gaussians

    left = total - done
    to_come = sum(cost(done + int(left * (i + 0.5) / _SAMPLES)) for i in range(_SAMPLES)) / _SAMPLES
    fixed = min(_OVERHEAD, step_seconds / 2)
    return left * (fixed + (step_seconds - fixed) * to_come / cost(done - 1))
