"""How a scene is trained: the loss, the learning rates and densification."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields
from types import SimpleNamespace
from typing import Any, Literal

from aa_gaussians.method import Method
from aa_gaussians.protocol import Protocol
from aa_gaussians.training.schedule import FULL_RUN

_MOST_HASTE, _OPACITY_HASTE = 8, 0.48
_MANY_CAMERAS, _LEAST_SH_PACE = 200, 0.22
_ENOUGH_CAMERAS, _LEAST_MEANS_PACE = 90, 0.4
_LEAST_BETA2, _MOST_SCALE_LR = 0.99, 0.072
_LIMITS = {
    "sh_degree": (0, 3),
    "ssim_lambda": (0, 1),
    "max_gaussians": (1, 2**31 - 1),
    "prune_share": (0, 1),
    "adam_beta2": (0, 0.99999),
}


@dataclass(frozen=True)
class Default:
    """What an option that is left at None becomes."""

    ours: Any
    papers: Any
    mcmc: Any = None  # with that strategy, in either recipe
    hastened: bool = False  # ours is for a full run, and rises in a shorter one

    def __str__(self) -> str:
        parts = [f"{self.ours}, more in a short run" if self.hastened else str(self.ours)]
        if self.papers != self.ours:
            parts.append(f"{self.papers} as published")
        if self.mcmc is not None:
            parts.append(f"{self.mcmc} with mcmc")
        return "; ".join(parts)


def option(ours: Any, papers: Any, **more: Any) -> Any:
    """A field that is None until it is settled. `--help` shows what it will be."""
    return field(default=None, metadata={"default": Default(ours, papers, **more)})


def chosen_later(rule: str) -> Any:
    """A field whose None is filled in by other code. `--help` shows the rule."""
    return field(default=None, metadata={"default": rule})


class Settled(SimpleNamespace):
    """A recipe's options by their names, with the defaults filled in."""


@dataclass
class Recipe:
    """Training settings. One left at None takes our default, or its paper's value as published."""

    strategy: Literal["adaptive", "mcmc"] | None = chosen_later(
        "adaptive; the paper's as published"
    )
    """How Gaussians are added: by dividing those with large screen gradients, or by MCMC."""
    max_gaussians: int | None = chosen_later("a budget that follows the capture and the memory")
    """A hard cap on the number of Gaussians."""
    densify: bool = True
    """Add and remove Gaussians during training."""
    sh_degree: int = 3
    """The highest degree of the spherical harmonics, 0 to 3."""
    ssim_lambda: float | None = option(0.3, 0.2)
    """The weight of 1 - SSIM in the loss; L1 has the rest."""
    l2_lambda: float | None = option(8.0, 0.0)
    """The weight of the squared error, which is added to that loss."""
    use_scale_regularization: bool = False
    """Penalise Gaussians whose longest axis is over max_gauss_ratio times their shortest."""
    max_gauss_ratio: float = 10.0
    """See use_scale_regularization."""
    use_absgrad: bool | None = option(True, False)
    """adaptive: judge by the sum of each pixel's absolute screen gradient."""
    densify_grad_thresh: float | None = option(2e-4, 2e-4)
    """adaptive: the mean screen gradient above which a Gaussian divides. Lower gives more."""
    split_long_axis: bool | None = option(True, False)
    """adaptive: cut Gaussians across their longest axis, in place of cloning and sampling."""
    reset_opacity: bool | None = option(False, True)
    """adaptive: make everything nearly transparent every 3,000 steps."""
    stop_split_at: int | None = option(15_000, 15_000, mcmc=25_000)
    """The step, out of 30,000, at which densification ends."""
    prune_share: float | None = option(0.2, 0.0)
    """adaptive: after densification, drop this share of the Gaussians, those that add least to the
    images. With under 50 photos, at least 120,000 are kept."""
    opacity_decay: float | None = option(0.0, 0.0, mcmc=0.01)
    """The weight of the mean opacity in the loss."""
    scale_decay: float | None = option(0.0, 0.0, mcmc=0.01)
    """The weight of the mean scale in the loss."""
    means_lr: float | None = option(1.6e-4, 1.6e-4, hastened=True)
    """The first learning rate of the means, in units of the scene's extent. Our default is lower
    with few photos."""
    colour_lr: float | None = option(4e-3, 2.5e-3, hastened=True)
    """The learning rate of the constant SH term."""
    sh_lr: float | None = option(8e-4, 1.25e-4, hastened=True)
    """The learning rate of the other SH terms. Our default is lower with few photos."""
    opacity_lr: float | None = option(0.05, 0.05)
    """The learning rate of the opacities' logits."""
    scale_lr: float | None = option(9e-3, 5e-3, hastened=True)
    """The learning rate of the scales' logarithms. Our default is higher with few photos."""
    rotation_lr: float | None = option(2.5e-3, 1e-3, hastened=True)
    """The learning rate of the quaternions."""
    means_lr_decay: float | None = option(0.1, 0.01)
    """What the means' learning rate falls to, exponentially, over the whole run."""
    means_lr_by_size: float | None = option(0.7, 0.0)
    """A Gaussian's mean moves in steps that grow with this power of its size."""
    final_lr_factor: float | None = option(0.01, 1.0)
    """What all learning rates fall to, in a straight line, over the second half of the run."""
    adam_beta2: float | None = option(0.999, 0.999)
    """How slowly Adam forgets the size of past gradients. Our default is lower in a short run."""
    sparse_adam: bool | None = option(True, False)
    """Leave the Gaussians that a step does not see as they are, which is faster."""

    @staticmethod
    def fine_tune() -> Recipe:
        """For a short fit of a scene that is already trained."""
        return Recipe(
            strategy="adaptive",
            densify=False,
            ssim_lambda=0.2,
            l2_lambda=0.0,
            means_lr=1e-4,
            means_lr_by_size=0.0,
            colour_lr=0.01,
            sh_lr=1e-3,
            opacity_lr=0.1,
            scale_lr=0.05,
            rotation_lr=5e-3,
            final_lr_factor=0.02,
            adam_beta2=0.999,
        )

    def validate(self) -> None:
        """Raise an error that names the first option that is out of its range."""
        if self.strategy not in (None, "adaptive", "mcmc"):
            raise ValueError(
                f"strategy must be 'adaptive' or 'mcmc', not {self.strategy!r}; "
                "an object goes to Fitter(strategy=...)"
            )
        for each in fields(Recipe):
            value, (low, high) = getattr(self, each.name), _LIMITS.get(each.name, (0, math.inf))
            if isinstance(value, int | float) and not (low <= value <= high and value < math.inf):
                raise ValueError(f"{each.name} must be from {low} to {high}, not {value}")

    def settled(
        self,
        method: Method,
        protocol: Protocol,
        views: int = FULL_RUN,
        cameras: int = _MANY_CAMERAS,
        random_start: bool = False,
    ) -> Settled:
        """The defaults filled in, for a run that sees `views` images in all, from `cameras`."""
        self.validate()
        papers = protocol.recipe == "papers"
        strategy = self.strategy or (method.traits.published_strategy if papers else "adaptive")
        # A short run has as far to go in fewer steps.
        haste = 1.0 if papers else min(math.sqrt(FULL_RUN / max(views, 1)), _MOST_HASTE)
        values = {}
        for each in fields(Recipe):
            value, default = getattr(self, each.name), each.metadata.get("default")
            if value is None and isinstance(default, Default):
                value = default.papers if papers else default.ours
                if default.hastened:
                    value *= haste
                if strategy == "mcmc" and default.mcmc is not None:
                    value = default.mcmc
            values[each.name] = value
        settled = Settled(**values | {"strategy": strategy})
        # Gradients shrink as the scene improves, and Adam must not be held back by early ones.
        if self.adam_beta2 is None and haste > 1:
            settled.adam_beta2 = max(1 - (1 - settled.adam_beta2) * haste**2, _LEAST_BETA2)
        # With few photos, colours that change freely with the view fit each and no other.
        if self.sh_lr is None and not papers:
            settled.sh_lr *= min(max((cameras / _MANY_CAMERAS) ** 2, _LEAST_SH_PACE), 1)
        # And Gaussians that roam from their seeds find places that suit only those photos.
        # They grow faster instead, to cover what lies between the seeds.
        if not (papers or random_start):
            pace = min(max(cameras / _ENOUGH_CAMERAS, _LEAST_MEANS_PACE), 1)
            if self.means_lr is None:
                settled.means_lr *= pace
            if self.scale_lr is None:
                settled.scale_lr = min(settled.scale_lr / pace, _MOST_SCALE_LR)
        # Division fades Gaussians, and in a very short run they must recover sooner. Faint ones
        # are slow to draw, and other viewers round them away. Random points would set as
        # floaters, though.
        if self.opacity_lr is None and not random_start:
            settled.opacity_lr *= max(_OPACITY_HASTE * haste, 1)
        # Higher rates keep the absolute gradient higher, without there being more detail to find.
        if self.densify_grad_thresh is None and settled.use_absgrad:
            settled.densify_grad_thresh *= min(max(int(haste), 1), 4)
        return settled
