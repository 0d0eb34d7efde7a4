"""The methods that nerfstudio finds through the package's entry points."""

from nerfstudio.plugins.types import MethodSpecification

from aa_gaussians.studio.compat.frozen_imports import freeze_imports
from aa_gaussians.studio.config import GaussianTrainerConfig

freeze_imports()

mip_splatting = MethodSpecification(
    GaussianTrainerConfig.for_method("mip-splatting"),
    "Mip-Splatting: Gaussian splatting with 3D and 2D filters, right at any zoom.",
)
analytic_splatting = MethodSpecification(
    GaussianTrainerConfig.for_method("analytic-splatting"),
    "Analytic-Splatting: Gaussians integrated over each pixel's window.",
)
aaa_gaussians = MethodSpecification(
    GaussianTrainerConfig.for_method("aaa-gaussians"),
    "AAA-Gaussians: evaluated in 3D and sorted per pixel, right at any field of view.",
)
