"""A nerfstudio method of your own: Mip-Splatting with another loss on the capture's depth maps.

export PYTHONPATH=examples NERFSTUDIO_METHOD_CONFIGS=depth-splatting=depth_loss:method
ns-train depth-splatting --data CAPTURE --pipeline.model.log-depth-weight 0.5
"""

from dataclasses import dataclass, field
from typing import Any

from nerfstudio.plugins.types import MethodSpecification
from torch import Tensor

from aa_gaussians.studio.config import GaussianTrainerConfig
from aa_gaussians.studio.model import GaussianModel, GaussianModelConfig
from aa_gaussians.studio.pipeline import GaussianPipelineConfig


class DepthModel(GaussianModel):
    def get_loss_dict(
        self, outputs: Any, batch: Any, metrics_dict: Any = None
    ) -> dict[str, Tensor]:
        losses = super().get_loss_dict(outputs, batch, metrics_dict)
        if "depth_image" in batch:  # the frame has a depth_file_path
            drawn, measured = outputs["depth"], batch["depth_image"]
            known = (measured > 0) & (drawn > 0)
            errors = (drawn[known] / measured[known]).log().abs()
            losses["depth_loss"] = self.config.log_depth_weight * errors.sum() / known.numel()
        return losses


@dataclass
class DepthModelConfig(GaussianModelConfig):
    _target: type = field(default_factory=lambda: DepthModel)
    depth_weight: float = 0.0
    """The weight of the built-in depth loss, which this one replaces."""
    log_depth_weight: float = 2.0
    """The weight of the error in the logarithm of the depth."""


method = MethodSpecification(
    GaussianTrainerConfig(
        method_name="depth-splatting", pipeline=GaussianPipelineConfig(model=DepthModelConfig())
    ),
    "Mip-Splatting with a depth loss.",
)
