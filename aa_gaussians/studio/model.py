"""The nerfstudio model: its flags, and the scene that it shows."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import torch
from nerfstudio.cameras.camera_optimizers import CameraOptimizerConfig
from nerfstudio.models.base_model import ModelConfig
from torch import Tensor
from tyro.conf import Suppress

from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method, MethodName
from aa_gaussians.studio.viewer import ViewableModel
from aa_gaussians.training.fitter import Fitter
from aa_gaussians.training.recipe import Recipe


@dataclass
class GaussianModelConfig(Recipe, ModelConfig):
    """How the scene is drawn and trained."""

    _target: type = field(default_factory=lambda: GaussianModel)
    render_method: MethodName = "mip"
    """The method to train and draw with. classic is the 3DGS baseline."""
    subpixels: int | Literal["auto"] | None = None
    """Blend k x k sub-pixels in eval, renders and the viewer. Default: auto; 1 as published."""
    train_subpixels: int = 1
    """Supersample training: the loss sees the mean of k x k sub-pixels. Over 1, it is also the
    default of subpixels."""
    filter_3d: bool | None = None
    """Apply the 3D filter. On by default, except for analytic as published."""
    filter_2d: float | None = None
    """The variance in square pixels that mip (0.1) and classic (0.3) add on the screen."""
    sort_per_pixel: bool = True
    """aaa: blend each pixel in the order of its own ray."""
    evaluate_3d: bool = True
    """aaa: evaluate Gaussians along the ray, not as 2D splats."""
    culling: bool = True
    """Test Gaussians against each tile and block of pixels. Only speed depends on it."""
    background_color: Literal["auto", "random", "black", "white"] = "auto"
    """auto: the dataset's own (white for Blender), else random with alpha and black without."""
    random_init: bool = False
    """Start from random points even if the dataset has its own."""
    num_downscales: int | None = None
    """Start training at 1 / 2^this of the resolution. Default: 2, or less for small images; 0 as
    published."""
    resolution_schedule: int = 3000
    """The resolution doubles after each this many steps of a full run (30000)."""
    camera_optimizer: CameraOptimizerConfig = field(default_factory=CameraOptimizerConfig)
    """Refine the poses of the training photos."""
    pose_lr: float = 0.15
    """The learning rate of poses: about how many pixels an update moves the image by."""
    use_bilateral_grid: bool = False
    """Correct each training photo's exposure and colour with a bilateral grid."""
    grid_shape: tuple[int, int, int] = (16, 16, 8)
    """The bilateral grid's cells across, down and in luminance."""
    grid_lr: float = 5e-3
    """The learning rate of the bilateral grids."""
    color_corrected_metrics: bool = False
    """Also score each image after fitting its colours to the photo's, as cc_psnr and so on."""

    # Settings of ray-marched models.
    enable_collider: Suppress[bool] = False
    collider_params: Suppress[None] = None
    loss_coefficients: Suppress[Any] = None
    eval_num_rays_per_chunk: Suppress[int] = 0
    prompt: Suppress[None] = None

    def recipe(self) -> Recipe:
        return Recipe(**{field.name: getattr(self, field.name) for field in fields(Recipe)})

    def method(self, as_published: bool) -> Method:
        filter_by_default = not (as_published and self.render_method == "analytic")
        return Method(
            self.render_method,
            filter_3d=filter_by_default if self.filter_3d is None else self.filter_3d,
            filter_2d=self.filter_2d,
            sort_per_pixel=self.sort_per_pixel,
            evaluate_3d=self.evaluate_3d,
            culling=self.culling,
        )

    def validate(self) -> None:
        self.settled(self.method(as_published=False).name, as_published=False)  # both check theirs
        at_least = {
            "subpixels": 1,
            "train_subpixels": 1,
            "num_downscales": 0,
            "resolution_schedule": 1,
        }
        for name, least in at_least.items():
            if isinstance(value := getattr(self, name), int) and value < least:
                raise ValueError(f"{name} must be {least} or more, not {value}")
        if min(self.grid_shape) < 1:
            raise ValueError(f"grid_shape must be positive, not {self.grid_shape}")


class GaussianModel(ViewableModel):
    """Shows the scene of a running fit, or one from a checkpoint. It holds no parameters itself."""

    config: GaussianModelConfig  # type: ignore[assignment]

    def populate_modules(self) -> None:
        self.config.validate()
        self._as_published: bool = self.kwargs["as_published"]
        self.method = self.config.method(self._as_published)
        shapes = [(0, 3), (0, 4), (0, 3), (0,), (0, 1, 3)]
        empty = Gaussians(*(torch.zeros(shape) for shape in shapes))  # type: ignore[arg-type]
        self.show(empty.to(self.kwargs["device"]), (0.0, 0.0, 0.0))

    def show(self, source: Fitter | Gaussians, background: tuple[float, float, float]) -> None:
        self._source, self._eval_background = source, background

    def show_poses(self, adjustments: Tensor) -> None:
        """Offer refined poses where the viewer and ns-export cameras look for them."""
        self.camera_optimizer = self.config.camera_optimizer.setup(
            num_cameras=len(adjustments), device="cpu"
        )
        if self.config.camera_optimizer.mode != "off":
            self.camera_optimizer.pose_adjustment.data = adjustments

    def scene(self) -> Gaussians:
        scene = self._source if isinstance(self._source, Gaussians) else self._source.scene()
        return replace(scene, method=self.method)

    def eval_background(self) -> Tensor:
        return torch.tensor(self._eval_background)

    def eval_subpixels(self) -> int | Literal["auto"]:
        trained = self.config.train_subpixels
        return self.config.subpixels or (trained if self._as_published or trained > 1 else "auto")

    def get_param_groups(self) -> dict[str, list]:
        return {}

    def get_training_callbacks(self, training_callback_attributes: Any) -> list:
        return []
