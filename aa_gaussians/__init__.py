"""Gaussian splatting that stays right at any zoom and field of view."""

from aa_gaussians.camera import Camera
from aa_gaussians.gaussians import Gaussians
from aa_gaussians.method import Method
from aa_gaussians.rendering.render import Image, render

__all__ = ["Camera", "Gaussians", "Image", "Method", "render"]
