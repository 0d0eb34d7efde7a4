"""What a densification strategy is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from aa_gaussians.gaussians import Gaussians
from aa_gaussians.training.parameters import Parameters
from aa_gaussians.training.schedule import Event, Moment, Plan

MIN_OPACITY = 0.005
"""A Gaussian that is fainter than this counts as gone."""


class Strategy(ABC):
    """Decides which Gaussians to add and remove. A subclass needs only `densify`."""

    noise: float = 0.0
    """How strongly each step shakes the nearly transparent Gaussians, as MCMC does."""

    @abstractmethod
    def densify(self, parameters: Parameters, moment: Moment) -> Parameters:
        """The Gaussians after one round: at most `moment.plan.cap` of them."""

    def start(self, seeds: Gaussians) -> Gaussians:
        """What training starts from, given Gaussians that have not been trained yet."""
        return seeds

    def schedule(self, plan: Plan) -> list[Event]:
        """All that this strategy does, in order."""
        return [Event(self.densify, plan.rounds)]

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values that a resumed run needs."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Take back what `state_dict` gave."""
