"""Reading and writing splat files."""

from aa_gaussians.formats.common import RangeError, SplatFileError
from aa_gaussians.formats.files import FORMATS, Format, encode, format_of, load, save, within_range

__all__ = [
    "FORMATS",
    "Format",
    "RangeError",
    "SplatFileError",
    "encode",
    "format_of",
    "load",
    "save",
    "within_range",
]
