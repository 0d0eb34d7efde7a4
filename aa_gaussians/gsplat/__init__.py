"""gsplat's `rasterization` on our kernels. It does not import gsplat."""

from aa_gaussians.gsplat.rendering import rasterization, sampling_rates

__all__ = ["rasterization", "sampling_rates"]
