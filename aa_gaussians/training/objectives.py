"""What a step minimises. An objective turns an image into a loss and the image's gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method
from aa_gaussians.native.loss import photometric_loss
from aa_gaussians.rendering.render import Image, average_down
from aa_gaussians.training.parameters import Parameters

Loss = Callable[[Image, Gaussians], Tensor]
"""A loss in Python. Gradients flow through the image's three parts and the scene's parameters."""


class Correction(Protocol):
    """Maps the rendered colours to those that a photo's camera would have recorded."""

    repeatable: bool

    def forward(self, rgb: Tensor) -> Tensor: ...

    def backward(self, d_shown: Tensor) -> Tensor:
        """The gradient of the last `rgb`. It may overwrite `d_shown`."""


class Differentiated:
    """A correction that is a torch function. Its own parameters receive gradients."""

    repeatable = False

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function = function

    @torch.enable_grad()
    def forward(self, rgb: Tensor) -> Tensor:
        # The image and its gradient are parts of one buffer. After `detach`, torch would take a
        # change to the gradient for one to the image.
        self._leaf = rgb.data.requires_grad_()
        self._shown = self._function(self._leaf)
        return self._shown.detach()

    def backward(self, d_shown: Tensor) -> Tensor:
        self._shown.backward(d_shown)
        assert self._leaf.grad is not None
        return self._leaf.grad.contiguous()


@dataclass(frozen=True)
class Verdict:
    loss: Tensor
    d_image: list[Tensor]  # of rgb alone, or of rgb, alpha and depth
    d_values: dict[str, Tensor]  # for the parameters that the loss reads directly


class Objective(Protocol):
    @property
    def needs_depth(self) -> bool:
        """Whether it reads alpha and depth, which makes the step slower."""

    @property
    def repeatable(self) -> bool:
        """Whether a second call does no harm, so that the first need not wait for a GPU."""

    def __call__(self, image: Sequence[Tensor], parameters: Parameters, spare: Tensor) -> Verdict:
        """`image` is rgb, and alpha and depth if needed. `spare` is memory for rgb's gradient."""


@dataclass(frozen=True)
class Photometric:
    """L1, SSIM and L2 against a photo, in one native pass."""

    target: Tensor
    background: Sequence[float]
    mask: Tensor | None
    ssim_weight: float
    l2_weight: float
    gains: Callable[[Tensor], Tensor] | None = None  # the loss's, given the image
    needs_depth = False
    repeatable = True

    def __call__(self, image: Sequence[Tensor], parameters: Parameters, spare: Tensor) -> Verdict:
        rgb = image[0]
        d_rgb = spare.view(-1)[: rgb.numel()].view(rgb.shape)
        photo = self.target, self.background, self.mask
        gains = self.gains(rgb) if self.gains else None
        loss = photometric_loss(rgb, *photo, self.ssim_weight, d_rgb, self.l2_weight, gains)
        return Verdict(loss, [d_rgb], {})


@dataclass(frozen=True)
class InPython:
    """A user's loss, differentiated by torch."""

    loss: Loss
    method: Method
    needs_depth = True
    repeatable = False

    @torch.enable_grad()
    def __call__(self, image: Sequence[Tensor], parameters: Parameters, spare: Tensor) -> Verdict:
        rgb, alpha, depth = leaves = [part.detach().requires_grad_() for part in image]
        values = {name: v.detach().requires_grad_() for name, v in parameters.values.items()}
        if (side := len(alpha) // len(rgb)) > 1:  # a correction has averaged the sub-pixels
            alpha, weighted = average_down(alpha, side), average_down(alpha * depth, side)
            depth = weighted / alpha.clamp_min(1e-12)
        scene = replace(parameters, values=values).scene(self.method)
        loss = self.loss(Image(rgb, alpha, depth), scene)
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise ValueError(
                f"a loss must be one number computed in torch from its arguments, not {loss!r}"
            )
        loss.backward()
        d_image = [torch.zeros_like(t) if t.grad is None else t.grad.contiguous() for t in leaves]
        d_values = {name: v.grad for name, v in values.items() if v.grad is not None}
        return Verdict(loss.detach().reshape(()), d_image, d_values)


class Corrected:
    """Another objective, which sees the colours after the corrections."""

    def __init__(self, objective: Objective, corrections: Sequence[Correction]) -> None:
        self._objective, self._corrections = objective, corrections
        self.needs_depth = objective.needs_depth
        self.repeatable = objective.repeatable and all(each.repeatable for each in corrections)

    def __call__(self, image: Sequence[Tensor], parameters: Parameters, spare: Tensor) -> Verdict:
        rgb = image[0]
        for correction in self._corrections:
            rgb = correction.forward(rgb)
        verdict = self._objective([rgb, *image[1:]], parameters, spare)
        for correction in reversed(self._corrections):
            verdict.d_image[0] = correction.backward(verdict.d_image[0])
        return verdict


@dataclass(frozen=True)
class DepthGuided:
    """Another objective, and a pull on the depth where that is known, which the loss omits."""

    objective: Objective
    depth: Tensor  # [H, W] of any size, 0 where unknown
    weight: float
    needs_depth = True

    @property
    def repeatable(self) -> bool:
        return self.objective.repeatable

    def __call__(self, image: Sequence[Tensor], parameters: Parameters, spare: Tensor) -> Verdict:
        verdict, depth = self.objective(image, parameters, spare), image[2]
        wanted = self.depth
        if wanted.shape != depth.shape:
            wanted = interpolate(wanted[None, None], depth.shape, mode="nearest-exact")[0, 0]
        weights = (self.weight / depth.numel() / wanted).nan_to_num_(posinf=0)
        errors = depth - wanted
        # Far errors count for less, or the sky seen through a gap would outweigh all else.
        d_depth = errors.sign().mul_(weights).div_((depth / wanted).nan_to_num_(1, 1).clamp_min_(1))
        d_rgb, *others = verdict.d_image
        d_others = (
            [others[0], others[1] + d_depth] if others else [torch.zeros_like(depth), d_depth]
        )
        return replace(verdict, d_image=[d_rgb, *d_others])
