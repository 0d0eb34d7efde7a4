"""What an export is asked to do."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from aa_gaussians.export.box import Box
from aa_gaussians.formats import format_of
from aa_gaussians.formats.streamed_sog import INDEX
from aa_gaussians.formats.writing import SpzVersion

Viewer = Literal["0.1", "0.3", "none"]
Coordinates = Literal["dataset", "model", "upright"]

MOST_LEVELS = 6


@dataclass(frozen=True)
class Options:
    """Each field is the flag of `aa-gaussians export` that has its name."""

    lossless: bool = False
    viewer: Viewer | None = None  # --for
    coordinates: Coordinates = "dataset"
    box: Box | None = None  # in the coordinates that are written
    remove_floaters: bool = False
    sh_degree: int | None = None
    max_gaussians: int | None = None
    max_megabytes: float | None = None
    levels: int = 0
    steps: int | None = None
    spz_version: SpzVersion = 4

    def check(self, output: Path) -> None:
        """Refuse at once what would otherwise fail after the fit."""
        kind = format_of(output)
        if output.is_dir():
            raise ValueError(f"{output} is a folder; the output must be a file")
        limits = {
            "sh_degree": (0, 3),
            "levels": (0, MOST_LEVELS),
            "max_gaussians": (1, math.inf),
            "steps": (0, math.inf),
        }
        for name, (low, high) in limits.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                allowed = f"{low} or more" if high == math.inf else f"from {low} to {high}"
                raise ValueError(f"--{name.replace('_', '-')} must be {allowed}, not {value}")
        if self.max_megabytes is not None and not 0 < self.max_megabytes < math.inf:
            raise ValueError(f"--max-megabytes must be a positive number, not {self.max_megabytes}")
        if self.max_megabytes is not None and self.levels and output.name == INDEX:
            raise ValueError(
                f"--max-megabytes is the size of the finest level, and {INDEX} holds all of them. "
                "Write to NAME.sog, which puts the streamed SOG beside it in NAME.lod/"
            )
        if not self.lossless:
            return
        if not kind.holds_rates:
            raise ValueError(f"{kind.name} cannot hold every value, so --lossless needs a .ply")
        changes = {
            "--for": self.viewer,
            "--sh-degree": self.sh_degree,
            "--max-gaussians": self.max_gaussians,
            "--max-megabytes": self.max_megabytes,
            "--levels": self.levels or None,
        }
        for flag, value in changes.items():
            if value is not None:
                raise ValueError(f"{flag} changes the Gaussians, so it cannot be --lossless")
