"""Clocks and tables for the benchmarks."""

from __future__ import annotations

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import torch


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def median_seconds(work: Callable[[], object], budget: float = 0.7) -> float:
    """After a warm-up, the median of at least three runs. A GPU's are queued ten at a time."""
    work()
    burst = 10 if torch.cuda.is_initialized() else 1
    times: list[float] = []
    while len(times) < 3 or sum(times) * burst < budget:
        start = now()
        for _ in range(burst):
            work()
        times.append((now() - start) / burst)
    return statistics.median(times)


def interleaved_seconds(
    cases: dict[str, Callable[[], object]], rounds: int = 5
) -> dict[str, float]:
    """Each case's median. They take turns, so that a slow spell of the machine hits all alike."""
    times = defaultdict(list)
    for _ in range(rounds):
        for name in random.sample(list(cases), len(cases)):
            start = now()
            cases[name]()
            times[name].append(now() - start)
    return {name: statistics.median(each) for name, each in times.items()}


class Stages:
    """For `backend.observing`: adds up the time that ends at each stage. "start" is the rest."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._last = now()

    def __call__(self, stage: str) -> None:
        earlier, self._last = self._last, now()
        self.seconds[stage] += self._last - earlier


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    names = list(header)
    lines = [names, ["---"] * len(names), *rows]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)


def publish(page: Path | None, name: str, text: str) -> None:
    """Prints `text`, and puts it between the page's two `<!-- name -->` lines."""
    print(text, flush=True)
    if page is not None:
        mark = f"<!-- {name} -->"
        before, _, after = page.read_text().split(mark)
        page.write_text(f"{before}{mark}\n{text}{mark}{after}")
