"""The nerfstudio model: its flags, and the scene that it shows."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal, get_type_hints

import torch
from nerfstudio.cameras.camera_optimizers import CameraOptimizerConfig
from nerfstudio.models.base_model import ModelConfig
from torch import Tensor
from tyro.conf import Suppress, arg

from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method, MethodName
from aa_gaussians.protocol import OURS, Protocol
from aa_gaussians.studio.losses import TrainableModel
from aa_gaussians.training.fitter import Fitter
from aa_gaussians.training.loop_options import LoopOptions
from aa_gaussians.training.recipe import Recipe, chosen_later
from aa_gaussians.training.strategies import Strategy


def _showing_defaults[Config](config: type[Config]) -> type[Config]:
    """Makes `--help` say what each None will become."""
    types = get_type_hints(config)
    for each in fields(config):  # type: ignore[arg-type]
        if default := each.metadata.get("default"):
            hint = arg(help_behavior_hint=f"(default: {default})")
            config.__annotations__[each.name] = Annotated[types[each.name], hint]
    return config


@_showing_defaults
@dataclass
class GaussianModelConfig(Recipe, LoopOptions, ModelConfig):
    """How the scene is drawn and trained."""

    _target: type = field(default_factory=lambda: GaussianModel)
    render_method: MethodName = "mip"
    """The method to train and draw with. classic is the 3DGS baseline."""
    subpixels: int | Literal["auto"] | None = chosen_later("auto; 1 as published")
    """Blend k x k sub-pixels in eval, renders and the viewer."""
    filter_3d: bool | None = chosen_later("True, except for analytic as published")
    """Apply the 3D filter."""
    filter_2d: float | None = chosen_later("0.1 for mip, 0.3 for classic")
    """The variance in square pixels that mip and classic add on the screen."""
    sort_per_pixel: bool = True
    """aaa: blend each pixel in the order of its own ray."""
    evaluate_3d: bool = True
    """aaa: evaluate Gaussians along the ray, not as 2D splats."""
    culling: bool = True
    """Test Gaussians against each tile and block of pixels. Only speed depends on it."""
    camera_optimizer: CameraOptimizerConfig = field(default_factory=CameraOptimizerConfig)
    """Refine the poses of the training photos."""
    color_corrected_metrics: bool = False
    """Also score each image after fitting its colours to the photo's, as cc_psnr and so on."""

    # Settings of ray-marched models.
    enable_collider: Suppress[bool] = False
    collider_params: Suppress[None] = None
    loss_coefficients: Suppress[Any] = None
    eval_num_rays_per_chunk: Suppress[int] = 0
    prompt: Suppress[None] = None

    def method(self, protocol: Protocol) -> Method:
        traits = Method(self.render_method).traits
        filter_by_default = protocol.recipe == "ours" or traits.published_filter_3d
        return Method(
            self.render_method,
            filter_3d=filter_by_default if self.filter_3d is None else self.filter_3d,
            filter_2d=self.filter_2d,
            sort_per_pixel=self.sort_per_pixel,
            evaluate_3d=self.evaluate_3d,
            culling=self.culling,
        )

    def validate(self) -> None:
        Recipe.validate(self)
        LoopOptions.validate(self)
        self.method(OURS)
        if isinstance(self.subpixels, int) and self.subpixels < 1:
            raise ValueError(f"subpixels must be 1 or more, not {self.subpixels}")


class GaussianModel(TrainableModel):
    """Shows the scene of a running fit, or one from a checkpoint. It holds no parameters itself."""

    config: GaussianModelConfig  # type: ignore[assignment]

    def populate_modules(self) -> None:
        self.config.validate()
        self._protocol: Protocol = self.kwargs["protocol"]
        self.method = self.config.method(self._protocol)
        self.gains: dict[str, Any] | None = None  # the training photos' exposures, for scoring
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

    def get_strategy(self) -> Strategy | None:
        """A subclass's own densification, in place of the one that the flags name."""
        return None

    def scene(self) -> Gaussians:
        if self.in_loss is not None:
            return self.in_loss
        scene = self._source if isinstance(self._source, Gaussians) else self._source.scene()
        return replace(scene, method=self.method)

    def eval_background(self) -> Tensor:
        return torch.tensor(self._eval_background)

    def eval_subpixels(self) -> int | Literal["auto"]:
        trained = self.config.train_subpixels
        return self.config.subpixels or (trained if trained > 1 else self._protocol.subpixels)

    def get_param_groups(self) -> dict[str, list]:
        return {}

    def get_training_callbacks(self, training_callback_attributes: Any) -> list:
        return []
