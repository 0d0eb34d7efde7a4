"""Splat files: PLY, SPZ and SOG."""

from aa_gaussians.formats.common import SplatFileError
from aa_gaussians.formats.files import load, save

__all__ = ["SplatFileError", "load", "save"]
