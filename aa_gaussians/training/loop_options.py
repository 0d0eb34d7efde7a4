"""How a capture's photos are fed to training, and what is learned about each."""

from __future__ import annotations

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from aa_gaussians.protocol import Protocol
from aa_gaussians.training.recipe import Default, chosen_later, option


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
    init_from: Path | None = None
    """Start from this splat file, which is in the dataset's coordinates."""
    stereo_seeds: bool | None = option(True, False)
    """Add seed points where neighbouring photos agree on a surface."""
    depth_weight: float | None = option(0.4, 0.0)
    """The weight of the capture's depth maps in the loss. At 0, they give no seeds either."""
    find_sky: bool | None = option(True, False)
    """Outdoors, draw the sky with distant Gaussians, and keep the near ones out of it."""
    clear_air: bool | None = option(True, False)
    """Remove Gaussians that hang just before a training camera."""
    learn_exposure: bool | None = option(True, False)
    """Learn each photo's exposure, white balance and vignetting, unless photos have alpha."""
    num_downscales: int | None = chosen_later("2, or less for small images; 0 as published")
    """Start training at 1 / 2^this of the resolution."""
    resolution_schedule: int = 3000
    """The resolution doubles after each this many steps of a full run (30000)."""
    pose_lr: float = 0.15
    """The learning rate of poses: about how many pixels an update moves the image by."""
    use_bilateral_grid: bool = False
    """Correct each training photo's exposure and colour with a bilateral grid, in place of
    learn_exposure."""
    grid_shape: tuple[int, int, int] = (16, 16, 8)
    """The bilateral grid's cells across, down and in luminance."""
    grid_lr: float = 5e-3
    """The learning rate of the bilateral grids."""

    def validate(self) -> None:
        """Raise an error that names the first option that is out of its range."""
        at_least = {"train_subpixels": 1, "num_downscales": 0, "resolution_schedule": 1}
        at_least["depth_weight"] = 0
        for name, least in at_least.items():
            if (value := getattr(self, name)) is not None and not value >= least:
                raise ValueError(f"{name} must be {least} or more, not {value}")
        if min(self.grid_shape) < 1:
            raise ValueError(f"grid_shape must be positive, not {self.grid_shape}")
        if self.random_init and self.init_from is not None:
            raise ValueError("random_init and init_from each say where to start; give one")

    def settled_options(self, protocol: Protocol) -> LoopOptions:
        """These options alone, with the defaults that depend only on the recipe filled in."""
        LoopOptions.validate(self)
        values: dict[str, Any] = {}
        for each in fields(LoopOptions):
            value, default = getattr(self, each.name), each.metadata.get("default")
            if value is None and isinstance(default, Default):
                value = getattr(default, protocol.recipe)
            values[each.name] = value
        return LoopOptions(**values)
