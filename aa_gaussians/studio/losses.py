"""splatfacto's hooks for a loss, and the helpers that its subclasses use, on our training step."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import pytorch_msssim
import torch
from nerfstudio.cameras.camera_optimizers import CameraOptimizerConfig
from nerfstudio.cameras.cameras import Cameras
from torch import Tensor

from aa_gaussians.camera import Camera
from aa_gaussians.captures.image_cache import Target
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.native.loss import image_loss
from aa_gaussians.rendering.render import Image
from aa_gaussians.studio.viewer import ViewableModel

_HOOKS = ("get_outputs", "get_metrics_dict", "get_loss_dict")
_WEIGHTS = ("ssim_lambda", "l2_lambda")


class TrainableModel(ViewableModel):
    """Training calls the hooks only if a subclass overrides one. Otherwise it stays native."""

    config: Any  # a GaussianModelConfig, whose module imports this one
    step = 0
    """The step in progress, or the one that a loaded checkpoint ends with, counted from 0."""
    in_loss: Gaussians | None = None
    """While the hooks run: the scene, with gradients."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.logged: dict[str, Any] = {}
        self._drawn: dict[str, Tensor] | None = None
        # splatfacto's hooks expect weights that are numbers, and a camera optimizer.
        if self.has_own_loss():
            recipe = self.config.settled(self.method, kwargs["protocol"])
            self.config = replace(self.config, **{name: getattr(recipe, name) for name in _WEIGHTS})
            self.camera_optimizer = CameraOptimizerConfig().setup(num_cameras=0, device="cpu")

    def get_outputs(self, camera: Any) -> Any:
        """In training, the image that the step has drawn, with gradients."""
        return super().get_outputs(camera) if self._drawn is None else self._drawn

    def get_metrics_dict(self, outputs: Any, batch: Any) -> dict[str, Any]:
        """Values to log, which `get_loss_dict` is also given."""
        photo = self.composite_with_background(batch["image"], outputs["background"])
        score = self.psnr(outputs["rgb"].detach(), photo)
        return {"psnr": score, "gaussian_count": self.num_points}

    def get_loss_dict(self, outputs: Any, batch: Any, metrics_dict: Any = None) -> dict[str, Any]:
        """The terms that training sums. docs/extending.md lists what the arguments hold."""
        photo = self.composite_with_background(batch["image"], outputs["background"])
        mask = batch["mask"][..., 0] if "mask" in batch else None
        weights = {"ssim_weight": self.config.ssim_lambda, "l2_weight": self.config.l2_lambda}
        return {"main_loss": image_loss(outputs["rgb"], photo, mask=mask, **weights)}

    def psnr(self, image: Tensor, truth: Tensor) -> Tensor:  # type: ignore[override]
        # torchmetrics takes a second to import, which every ns-train would pay.
        from torchmetrics.functional.image import peak_signal_noise_ratio

        return peak_signal_noise_ratio(image, truth, data_range=1.0)

    def ssim(self, first: Tensor, second: Tensor) -> Tensor:  # type: ignore[override]
        """Of [B, 3, H, W] images, as splatfacto's loss has it."""
        return pytorch_msssim.ssim(first, second, data_range=1.0)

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
        drawn = {  # copies, which a subclass may change or keep: the next step reuses the memory
            "rgb": image.rgb.clone(),
            "accumulation": image.alpha[..., None].clone(),
            "depth": image.depth[..., None].clone(),
            "background": image.rgb.new_tensor(background),
        }
        batch = {"image": target.image / 255, "image_idx": index, "camera": target.camera}
        for name, pixels in (("mask", target.mask), ("depth_image", target.depth)):
            if pixels is not None:
                batch[name] = pixels[..., None]
        self.in_loss, self._drawn = scene, drawn
        try:
            own = type(self).get_outputs is not TrainableModel.get_outputs
            camera = _host_camera(target.camera, index).to(self.device) if own else None
            outputs = self.get_outputs(camera)
            metrics = self.get_metrics_dict(outputs, batch)
            losses = self.get_loss_dict(outputs, batch, metrics)
        finally:
            self.in_loss = self._drawn = None
        self.logged = {name: torch.as_tensor(v).detach() for name, v in (metrics | losses).items()}
        return sum(losses.values(), start=image.rgb.new_zeros(()))


def _host_camera(camera: Camera, index: int) -> Cameras:
    """As splatfacto's datamanager gives it: a batch of one, with OpenGL axes."""
    pose = camera.viewmat.inverse()[None, :3] * torch.tensor([1.0, -1.0, -1.0, 1.0])
    (fx, _, cx), (_, fy, cy), _ = camera.K.tolist()
    return Cameras(pose, fx, fy, cx, cy, camera.width, camera.height, metadata={"cam_idx": index})
