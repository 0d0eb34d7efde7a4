"""How a capture's photos are fed to training, and what is learned about each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from aa_gaussians.training.recipe import chosen_later


@dataclass
class LoopOptions:
    """The settings of a `TrainingLoop` beyond its `Recipe`."""

    train_subpixels: int = 1
    """Supersample training: the loss sees the mean of k x k sub-pixels. Over 1, it is also the
    default of subpixels."""
    background_color: Literal["auto", "random", "black", "white"] = "auto"
    """auto: the dataset's own (white for Blender), else random with alpha and black without."""
    random_init: bool = False
    """Start from random points even if the dataset has its own."""
    num_downscales: int | None = chosen_later("2, or less for small images; 0 as published")
    """Start training at 1 / 2^this of the resolution."""
    resolution_schedule: int = 3000
    """The resolution doubles after each this many steps of a full run (30000)."""
    pose_lr: float = 0.15
    """The learning rate of poses: about how many pixels an update moves the image by."""
    use_bilateral_grid: bool = False
    """Correct each training photo's exposure and colour with a bilateral grid."""
    grid_shape: tuple[int, int, int] = (16, 16, 8)
    """The bilateral grid's cells across, down and in luminance."""
    grid_lr: float = 5e-3
    """The learning rate of the bilateral grids."""

    def validate(self) -> None:
        """Raise an error that names the first option that is out of its range."""
        at_least = {"train_subpixels": 1, "num_downscales": 0, "resolution_schedule": 1}
        for name, least in at_least.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise ValueError(f"{name} must be {least} or more, not {value}")
        if min(self.grid_shape) < 1:
            raise ValueError(f"grid_shape must be positive, not {self.grid_shape}")
