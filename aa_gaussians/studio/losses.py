"""splatfacto's hooks for a loss, `get_loss_dict` and `get_metrics_dict`, on our training step."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from aa_gaussians.captures.image_cache import Target
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.native.loss import image_loss
from aa_gaussians.rendering.render import Image
from aa_gaussians.studio.viewer import ViewableModel

_HOOKS = ("get_loss_dict", "get_metrics_dict")


class TrainableModel(ViewableModel):
    """Training calls the hooks only if a subclass overrides one. Otherwise it stays native."""

    in_loss: Gaussians | None = None
    """While the hooks run: the scene, with gradients."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.logged: dict[str, Any] = {}

    def get_metrics_dict(self, outputs: Any, batch: Any) -> dict[str, Any]:
        """Values to log, which `get_loss_dict` is also given."""
        return {}

    def get_loss_dict(self, outputs: Any, batch: Any, metrics_dict: Any = None) -> dict[str, Any]:
        """The terms that training sums. docs/extending.md lists what the arguments hold."""
        photo = self.composite_with_background(batch["image"], outputs["background"])
        mask = batch["mask"][..., 0] if "mask" in batch else None
        weight = self.config.ssim_lambda
        return {"main_loss": image_loss(outputs["rgb"], photo, mask=mask, ssim_weight=weight)}

    def get_gt_img(self, image: Tensor) -> Tensor:
        """A batch's photo already has the size, the type and the device of the outputs."""
        return image

    def _downscale_if_required(self, image: Tensor) -> Tensor:
        """splatfacto's subclasses call this on masks and depth maps, which need nothing either."""
        return image

    @property
    def scales(self) -> Tensor:
        return super().scales if self.in_loss is None else self.in_loss.scales.log()

    @property
    def opacities(self) -> Tensor:
        if self.in_loss is None:
            return super().opacities
        return self.in_loss.opacities.logit(eps=1e-7)[:, None]

    @property
    def gauss_params(self) -> dict[str, Tensor]:  # type: ignore[override]
        names = ("means", "scales", "quats", "features_dc", "features_rest", "opacities")
        return {name: getattr(self, name) for name in names}

    def has_own_loss(self) -> bool:
        return any(
            getattr(type(self), name) is not getattr(TrainableModel, name) for name in _HOOKS
        )

    def total_loss(
        self, image: Image, scene: Gaussians, target: Target, index: int, background: Any
    ) -> Tensor:
        outputs = {
            "rgb": image.rgb,
            "accumulation": image.alpha[..., None],
            "depth": image.depth[..., None],
            "background": image.rgb.new_tensor(background),
        }
        batch = {"image": target.image / 255, "image_idx": index, "camera": target.camera}
        for name, pixels in (("mask", target.mask), ("depth_image", target.depth)):
            if pixels is not None:
                batch[name] = pixels[..., None]
        self.in_loss = scene
        try:
            metrics = self.get_metrics_dict(outputs, batch)
            losses = self.get_loss_dict(outputs, batch, metrics)
        finally:
            self.in_loss = None
        self.logged = {name: torch.as_tensor(v).detach() for name, v in (metrics | losses).items()}
        return sum(losses.values())
