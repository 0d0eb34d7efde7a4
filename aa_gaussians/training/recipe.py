"""How a scene is trained: learning rates, schedules and densification."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from typing import Any, Literal

from aa_gaussians.method import MethodName

FULL_RUN = 30_000
"""Step numbers in a recipe are for a run of this length, and scale with the actual one."""

Strategy = Literal["adaptive", "mcmc"]


@dataclass
class Recipe:
    """Training settings. One left at None takes the method's default or its paper's value."""

    strategy: Strategy | None = None
    """Densification: clone and split by screen gradient, or MCMC relocation."""
    max_gaussians: int | None = None
    """A hard cap on the number of Gaussians. By default it is about one for every 200 training
    pixels, and never more than fit the device's memory."""
    densify: bool = True
    """Add and remove Gaussians during training."""
    sh_degree: int = 3
    """The highest degree of the spherical harmonics, 0 to 3."""
    ssim_lambda: float = 0.2
    """The weight of 1 - SSIM in the loss; L1 has the rest."""
    use_scale_regularization: bool = False
    """Penalise Gaussians whose longest axis is over max_gauss_ratio times their shortest."""
    max_gauss_ratio: float = 10.0
    """See use_scale_regularization."""
    use_absgrad: bool | None = None
    """adaptive: judge by the sum of each pixel's absolute screen gradient."""
    densify_grad_thresh: float | None = None
    """adaptive: the mean screen gradient above which a Gaussian divides. Lower gives more."""
    split_long_axis: bool | None = None
    """adaptive: cut Gaussians across their longest axis, in place of cloning and sampling."""
    reset_opacity: bool | None = None
    """adaptive: make everything nearly transparent every 3,000 steps."""
    stop_split_at: int | None = None
    """The step, out of 30,000, at which densification ends."""
    opacity_decay: float | None = None
    """The weight of the mean opacity in the loss."""
    scale_decay: float | None = None
    """The weight of the mean scale in the loss."""
    means_lr: float | None = None
    """The first learning rate of the means, in units of the scene's extent."""
    colour_lr: float | None = None
    """The learning rate of the constant SH term."""
    sh_lr: float | None = None
    """The learning rate of the other SH terms."""
    opacity_lr: float | None = None
    """The learning rate of the opacities' logits."""
    scale_lr: float | None = None
    """The learning rate of the scales' logarithms."""
    rotation_lr: float | None = None
    """The learning rate of the quaternions."""
    final_lr_factor: float | None = None
    """What the learning rates other than the means' fall to over the second half of the run."""

    @staticmethod
    def fine_tune() -> Recipe:
        """For a short fit of a scene that is already trained."""
        return Recipe(
            strategy="adaptive",
            densify=False,
            opacity_decay=0.0,
            scale_decay=0.0,
            means_lr=1e-4,
            colour_lr=0.01,
            sh_lr=1e-3,
            opacity_lr=0.1,
            scale_lr=0.05,
            rotation_lr=5e-3,
            final_lr_factor=0.02,
        )

    def settled(
        self,
        method: MethodName,
        as_published: bool,
        views: int = FULL_RUN,
        random_start: bool = False,
    ) -> Settings:
        """Every None filled in, for a run that sees `views` images in all."""
        given = {f.name: v for f in fields(Recipe) if (v := getattr(self, f.name)) is not None}
        strategy = self.strategy or ("mcmc" if method == "aaa" and as_published else "adaptive")
        values = _PUBLISHED | _PUBLISHED_BY_STRATEGY[strategy]
        haste = 1.0
        if not as_published:
            # A short run has as far to go in fewer steps.
            haste = min(math.sqrt(FULL_RUN / max(views, 1)), _MOST_HASTE)
            values |= _OURS | {name: rate * haste for name, rate in _OUR_RATES.items()}
            # Division fades Gaussians, and in a very short run they must recover sooner. Faint ones
            # are slow to draw, and other viewers round them away. Random points would set as
            # floaters, though.
            if not random_start:
                values["opacity_lr"] *= max(_OPACITY_HASTE * haste, 1)
        values |= given | {"strategy": strategy}
        # Higher rates keep the absolute gradient higher, without there being more detail to find.
        steps_up = min(max(int(haste), 1), 4) if values["use_absgrad"] else 1
        values.setdefault("densify_grad_thresh", 2e-4 * steps_up)
        return Settings(**values)


@dataclass(frozen=True)
class Settings:
    """A `Recipe` with a value for everything."""

    strategy: Strategy
    max_gaussians: int | None
    densify: bool
    sh_degree: int
    ssim_lambda: float
    use_scale_regularization: bool
    max_gauss_ratio: float
    use_absgrad: bool
    densify_grad_thresh: float
    split_long_axis: bool
    reset_opacity: bool
    stop_split_at: int
    opacity_decay: float
    scale_decay: float
    means_lr: float
    colour_lr: float
    sh_lr: float
    opacity_lr: float
    scale_lr: float
    rotation_lr: float
    final_lr_factor: float

    def __post_init__(self) -> None:
        limits = {"sh_degree": (0, 3), "ssim_lambda": (0, 1), "max_gaussians": (1, 2**31 - 1)}
        for name, value in vars(self).items():
            low, high = limits.get(name, (0, math.inf))
            if isinstance(value, int | float) and not (low <= value <= high and value < math.inf):
                raise ValueError(f"{name} must be from {low} to {high}, not {value}")


_PUBLISHED: dict[str, Any] = {
    "max_gaussians": None,
    "use_absgrad": False,
    "split_long_axis": False,
    "reset_opacity": True,
    "means_lr": 1.6e-4,
    "colour_lr": 2.5e-3,
    "sh_lr": 1.25e-4,
    "opacity_lr": 0.05,
    "scale_lr": 5e-3,
    "rotation_lr": 1e-3,
    "final_lr_factor": 1.0,
}
_PUBLISHED_BY_STRATEGY: dict[Strategy, dict[str, Any]] = {
    "adaptive": {"stop_split_at": 15_000, "opacity_decay": 0.0, "scale_decay": 0.0},
    "mcmc": {"stop_split_at": 25_000, "opacity_decay": 0.01, "scale_decay": 0.01},
}
_OURS: dict[str, Any] = {
    "use_absgrad": True,
    "split_long_axis": True,
    "reset_opacity": False,
    "final_lr_factor": 0.1,
}
_OUR_RATES = {
    "means_lr": 8e-5,
    "colour_lr": 2.5e-3,
    "sh_lr": 2e-4,
    "scale_lr": 6e-3,
    "rotation_lr": 1.2e-3,
}
_MOST_HASTE, _OPACITY_HASTE = 8, 0.48


@dataclass(frozen=True)
class Schedule:
    """When things happen in a run of `total` steps, each of which sees `ranks` views."""

    total: int
    ranks: int = 1

    def at(self, full_run_step: int) -> int:
        return max(round(full_run_step * self.total / FULL_RUN), 1)

    @property
    def interval(self) -> int:
        """Steps between densifications: 100 in a full run.

        A short run needs both enough rounds and enough views in each, so it shortens by the root.
        """
        views = 100 * math.sqrt(min(self.total * self.ranks / FULL_RUN, 1))
        return max(round(views / self.ranks), 5)
