"""Ways to add and remove Gaussians during training."""

from aa_gaussians.training.parameters import Parameters
from aa_gaussians.training.schedule import Event, Moment, Plan
from aa_gaussians.training.strategies.adaptive import Adaptive
from aa_gaussians.training.strategies.base import Strategy
from aa_gaussians.training.strategies.mcmc import Mcmc

__all__ = ["Adaptive", "Event", "Mcmc", "Moment", "Parameters", "Plan", "Strategy"]
