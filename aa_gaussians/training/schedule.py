"""When things happen. A schedule is a list of events, each with the steps that it follows."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from aa_gaussians.method import Method
from aa_gaussians.protocol import Protocol
from aa_gaussians.training.parameters import Parameters

if TYPE_CHECKING:
    from aa_gaussians.training.recipe import Settled

FULL_RUN = 30_000
"""Step numbers in a recipe are for a run of this length, and scale with the actual one."""

_FIRST_DENSIFICATION = 500


@dataclass(frozen=True)
class Plan:
    """What is fixed for the whole of a run."""

    recipe: Settled
    method: Method
    protocol: Protocol
    steps: int
    ranks: int  # each step sees this many views
    extent: float  # the length that rates and sizes are measured in
    focal: float  # the longest among the training views, in pixels
    cap: int  # the most Gaussians
    white_background: bool
    cameras: int  # how many training views there are

    def at(self, full_run_step: int) -> int:
        """The step that is as far into this run as that one is into a full run."""
        return max(round(full_run_step * self.steps / FULL_RUN), 1)

    @property
    def rounds(self) -> range:
        """The steps after which Gaussians are added and removed: every 100th in a full run.

        A short run needs both enough rounds and enough views in each, so it shortens by the root.
        """
        views = 100 * math.sqrt(min(self.steps * self.ranks / FULL_RUN, 1))
        interval = max(round(views / self.ranks), 5)
        first = (self.at(_FIRST_DENSIFICATION) // interval + 1) * interval
        return range(first, self.at(self.recipe.stop_split_at), interval)


@dataclass(frozen=True)
class Moment:
    """What an event knows when it happens."""

    plan: Plan
    step: int  # how many are done
    generator: torch.Generator  # on the CPU; the same on every rank, and after a resume


@dataclass(frozen=True)
class Event:
    """`action` changes the parameters in place and returns them, or returns new ones."""

    action: Callable[[Parameters, Moment], Parameters]
    after: Container[int]
