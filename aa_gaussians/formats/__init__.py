"""Reading and writing splat files."""

from aa_gaussians.formats.common import RangeError, SplatFileError, SplatFileWarning
from aa_gaussians.formats.reading import load
from aa_gaussians.formats.writing import (
    FORMATS,
    Format,
    encode,
    format_of,
    save,
    save_levels,
    within_range,
)

__all__ = [
    "FORMATS",
    "Format",
    "RangeError",
    "SplatFileError",
    "SplatFileWarning",
    "encode",
    "format_of",
    "load",
    "save",
    "save_levels",
    "within_range",
]
